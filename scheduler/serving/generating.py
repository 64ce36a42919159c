"""A program's requests for tokens: checks them on the way in, and routes their tokens out."""

from array import array
from collections import defaultdict

import numpy as np

from lahar.protocol import messages as m
from lahar.protocol.errors import GraphError, LaharError
from lahar.protocol.steps import NO_TOKEN, NOT_FINITE, Limits
from lahar.protocol.values import Array
from lahar.scheduler.serving.batching import Batcher
from lahar.scheduler.serving.inputs import GraphInterface
from lahar.scheduler.serving.pipeline import IssuedStep, Phase, Pipeline
from lahar.scheduler.serving.sequences import TokenSequence

MAX_SEQUENCES = 4096

# JSON has no infinity, and OpenAI's API reports this for an impossible token.
_IMPOSSIBLE = -9999.0


class Generator:
    def __init__(self, interface: GraphInterface, limits: Limits, lanes: int) -> None:
        assert interface.loop
        self.batcher = Batcher(limits, lanes)
        self._interface, self._loop = interface, interface.loop
        self._context = limits.context
        self._sequences: dict[tuple[bytes, int], TokenSequence] = {}

    def longest(self) -> int:
        """The context in which all its sequences could finish."""
        return max((sequence.max_length for sequence in self._sequences.values()), default=0)

    def restart(self, limits: Limits, lanes: int) -> list[tuple[bytes, m.Failed]]:
        """With an empty KV cache, which the sequences' committed tokens fill again.

        Returns the refusals for sequences that are already too long for it.
        """
        self.batcher = Batcher(limits, lanes, self.batcher.status().preemptions)
        self._context, refusals = limits.context, []
        for sequence in list(self._sequences.values()):
            sequence.forget_steps()
            sequence.max_length = min(sequence.max_length, limits.context)
            if len(sequence.tokens) < limits.context:
                self.batcher.add(sequence)
            else:
                del self._sequences[sequence.client, sequence.request]
                reason = f"the context shrank to {limits.context:,} tokens when a worker left"
                refusals.append(
                    (sequence.client, m.Failed(request=sequence.request, reason=reason))
                )
        return refusals

    def add(self, client: bytes, request: m.Generate) -> None:
        self._check(client, request)
        sequence = self._sequences[client, request.request] = TokenSequence(
            request.request,
            array("i", request.prompt.tobytes()),
            min(len(request.prompt) + request.max_tokens, self._context),
            frozenset(request.stop_tokens),
            request.sampling,
            client,
            request.logprobs,
            None if request.allowed is None else self._mask(request.allowed),
        )
        self.batcher.add(sequence)

    def allow(self, client: bytes, allow: m.Allow) -> None:
        """A refusal ends the request, as any other does."""
        if not (sequence := self._sequences.get((client, allow.request))):
            return
        try:
            if not sequence.is_constrained or sequence.allowed is not None:
                raise LaharError("allow follows each token of a generation that began with a mask")
            sequence.allowed = self._mask(allow.allowed)
        except LaharError:
            self.cancel(client, allow.request)
            raise

    def cancel(self, client: bytes, request: int) -> None:
        if sequence := self._sequences.pop((client, request), None):
            self.batcher.cancel(sequence)

    def cancel_all(self, client: bytes) -> None:
        for key in [key for key in self._sequences if key[0] == client]:
            self.cancel(*key)

    def issue(self, pipeline: Pipeline) -> bool:
        """Whether there was a step to issue."""
        if not (plan := self.batcher.plan_step(pipeline.next_step)):
            return False
        loop, outputs = self._loop, [self._loop.sampled]
        if loop.logprobs and any(sequence.logprobs is not None for sequence in plan.sampled):
            outputs.append(loop.logprobs)
        phase: Phase = "prefill" if plan.prefilled else "decode"
        pipeline.issue(
            phase, plan.runs, {loop.input: np.array(plan.tokens, np.int32)}, outputs, loop.input
        )
        return True

    def retire(self, issued: IssuedStep) -> list[tuple[bytes, m.Message]]:
        """The step's tokens, and its failures, each with its client."""
        items: dict[bytes, list[m.Committed]] = defaultdict(list)
        failures: list[tuple[bytes, m.Message]] = []
        tokens = issued.outputs[self._loop.sampled].tolist()
        for sequence, row, token, finish in self.batcher.finish(issued.step, tokens):
            if token == NO_TOKEN:
                del self._sequences[sequence.client, sequence.request]
                failures.append(
                    (sequence.client, m.Failed(request=sequence.request, reason=NOT_FINITE))
                )
                continue
            logprobs = None
            if sequence.logprobs is not None and self._loop.logprobs:
                logprobs = _logprobs(issued.outputs[self._loop.logprobs][row], sequence.logprobs)
            cached = sequence.cached_tokens or 0
            items[sequence.client].append(
                m.Committed(sequence.request, token, finish, cached, logprobs)
            )
            if finish:
                del self._sequences[sequence.client, sequence.request]
        return [(client, m.Tokens(items=tuple(own))) for client, own in items.items()] + failures

    def _check(self, client: bytes, request: m.Generate) -> None:
        loop, prompt = self._loop, request.prompt
        if len(self._sequences) >= MAX_SEQUENCES:
            raise LaharError(f"a program takes at most {MAX_SEQUENCES:,} requests at once")
        if (client, request.request) in self._sequences:
            raise LaharError(f"request {request.request} is already in use")
        if prompt.ndim != 1 or prompt.dtype != np.int32:
            raise GraphError("a prompt is a flat int32 array")
        if not len(prompt):
            raise GraphError("the prompt is empty")
        self._interface.check_ids(loop.input, int(prompt.min()), int(prompt.max()))
        if len(prompt) >= self._context:
            raise GraphError(
                f"a prompt of {len(prompt):,} tokens leaves no room in a context of "
                f"{self._context:,}"
            )
        if (highest := max(request.sampling.logit_bias, default=0)) >= loop.vocabulary:
            raise GraphError(
                f"logit_bias names token {highest}, but ids end at {loop.vocabulary - 1}"
            )
        if request.logprobs is not None and (
            not loop.logprobs or request.logprobs > loop.top_count
        ):
            raise GraphError(
                f"this needs a graph with a top_logprobs node, of count {request.logprobs} or more"
            )

    def _mask(self, allowed: Array) -> Array:
        """The mask, cut or padded to the vocabulary."""
        if allowed.ndim != 1 or allowed.dtype != np.int32:
            raise GraphError("a mask of allowed tokens is a flat int32 array")
        words, spare_bits = -(-self._loop.vocabulary // 32), -self._loop.vocabulary % 32
        mask = np.zeros(words, np.int32)
        mask[: len(allowed)] = allowed[:words]
        mask.view(np.uint32)[-1] &= 0xFFFFFFFF >> spare_bits
        if not mask.any():
            raise GraphError("the mask allows no token")
        return mask


def _logprobs(pairs: Array, count: int) -> m.Logprobs:
    values = np.fmax(pairs[: 1 + count, 1], _IMPOSSIBLE).clip(max=0).tolist()
    ids = pairs[1 : 1 + count, 0].astype(int).tolist()
    return m.Logprobs(values[0], tuple(zip(ids, values[1:], strict=True)))
