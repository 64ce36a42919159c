"""A program's requests for tokens: checks them on the way in, and routes their tokens out."""

from array import array
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from lahar.protocol import messages as m
from lahar.protocol.errors import GraphError, LaharError
from lahar.protocol.steps import Limits
from lahar.protocol.values import Array
from lahar.scheduler.serving.batching import Batcher
from lahar.scheduler.serving.inputs import Interface
from lahar.scheduler.serving.pipeline import Flight, Phase, Pipeline
from lahar.scheduler.serving.streams import Stream

MAX_STREAMS = 4096

# JSON has no infinity, and OpenAI's API reports this for an impossible token.
_IMPOSSIBLE = -9999.0


class Generator:
    def __init__(self, interface: Interface, limits: Limits, lanes: int) -> None:
        assert interface.loop
        self.batcher = Batcher(limits, lanes)
        self._interface, self._loop = interface, interface.loop
        self._context = limits.context
        self._streams: dict[tuple[bytes, int], Stream] = {}

    def longest(self) -> int:
        """The context in which all its streams could finish."""
        return max((stream.max_length for stream in self._streams.values()), default=0)

    def restart(self, limits: Limits, lanes: int) -> list[tuple[bytes, m.Failed]]:
        """With an empty KV cache, which the streams' committed tokens fill again.

        Returns the refusals for streams that are already too long for it.
        """
        self.batcher = Batcher(limits, lanes, self.batcher.status().preemptions)
        self._context, refusals = limits.context, []
        for stream in list(self._streams.values()):
            stream.forget_steps()
            stream.max_length = min(stream.max_length, limits.context)
            if len(stream.tokens) < limits.context:
                self.batcher.add(stream)
            else:
                del self._streams[stream.client, stream.request]
                reason = f"the context shrank to {limits.context:,} tokens when a worker left"
                refusals.append((stream.client, m.Failed(request=stream.request, reason=reason)))
        return refusals

    def add(self, client: bytes, request: m.Generate) -> None:
        self._check(client, request)
        stream = self._streams[client, request.request] = Stream(
            request.request,
            array("i", request.prompt.tobytes()),
            min(len(request.prompt) + request.max_tokens, self._context),
            frozenset(request.stop_tokens),
            request.sampling,
            client,
            request.logprobs,
            None if request.allowed is None else self._mask(request.allowed),
        )
        self.batcher.add(stream)

    def allow(self, client: bytes, allow: m.Allow) -> None:
        """A refusal ends the request, as any other does."""
        if not (stream := self._streams.get((client, allow.request))):
            return
        try:
            if not stream.is_constrained or stream.allowed is not None:
                raise LaharError("allow follows each token of a generation that began with a mask")
            stream.allowed = self._mask(allow.allowed)
        except LaharError:
            self.cancel(client, allow.request)
            raise

    def cancel(self, client: bytes, request: int) -> None:
        if stream := self._streams.pop((client, request), None):
            self.batcher.cancel(stream)

    def cancel_all(self, client: bytes) -> None:
        for key in [key for key in self._streams if key[0] == client]:
            self.cancel(*key)

    def issue(self, pipeline: Pipeline) -> bool:
        """Whether there was a step to issue."""
        if not (batch := self.batcher.next_batch(pipeline.next_step)):
            return False
        loop, outputs = self._loop, [self._loop.sampled]
        if loop.logprobs and any(stream.logprobs is not None for stream in batch.sampled):
            outputs.append(loop.logprobs)
        phase: Phase = "prefill" if batch.prefilled else "decode"
        pipeline.issue(
            phase, batch.runs, {loop.input: np.array(batch.tokens, np.int32)}, outputs, loop.input
        )
        return True

    def retire(self, flight: Flight) -> Mapping[bytes, m.Tokens]:
        """The step's tokens, by client."""
        items: dict[bytes, list[m.Committed]] = defaultdict(list)
        tokens = flight.outputs[self._loop.sampled].tolist()
        for stream, row, token, finish in self.batcher.finish(flight.step, tokens):
            logprobs = None
            if stream.logprobs is not None and self._loop.logprobs:
                logprobs = _logprobs(flight.outputs[self._loop.logprobs][row], stream.logprobs)
            cached = stream.cached_tokens or 0
            items[stream.client].append(
                m.Committed(stream.request, token, finish, cached, logprobs)
            )
            if finish:
                del self._streams[stream.client, stream.request]
        return {client: m.Tokens(items=tuple(own)) for client, own in items.items()}

    def _check(self, client: bytes, request: m.Generate) -> None:
        loop, prompt = self._loop, request.prompt
        if len(self._streams) >= MAX_STREAMS:
            raise LaharError(f"a program takes at most {MAX_STREAMS:,} requests at once")
        if (client, request.request) in self._streams:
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
