"""`/v1/embeddings` as OpenAI has it, and `/v1/rerank` as Jina, Cohere and llama.cpp have it."""

import base64
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from pydantic import AliasChoices, BeforeValidator, Field

from lahar.models.embedding.batches import Text, normalised
from lahar.protocol.values import Array
from lahar.server.apis.reply import dump
from lahar.server.bodies import checked
from lahar.server.confinement import spend
from lahar.server.errors import ApiError
from lahar.server.intake import Json, Supplied
from lahar.server.preparing import TOKENIZING, Preparer
from lahar.server.schemas import Fields

MAX_INPUTS = 2048
MAX_TOKENS = 2**20


def _inputs(value: object) -> object:
    def is_text(each: object) -> bool:
        is_ids = isinstance(each, list) and all(type(id) is int for id in each)
        return is_ids or isinstance(each, str)

    inputs = [value] if value != [] and is_text(value) else value
    if not (isinstance(inputs, list) and all(map(is_text, inputs))):
        raise ValueError("expected a string, a list of token ids, or a list of either")
    return inputs


def _document(value: object) -> object:
    return value.get("text") if isinstance(value, dict) else value


class _Cutting(Fields):
    truncate: bool = False
    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] = 0
    """vLLM's, where -1 is the model's limit."""


class _EmbeddingRequest(_Cutting):
    input: Annotated[
        list[str | list[int]],
        Field(min_length=1, max_length=MAX_INPUTS),
        BeforeValidator(_inputs),
    ]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Field(ge=1)] | None = None


class _RerankRequest(_Cutting):
    query: str
    documents: Annotated[
        list[Annotated[str, BeforeValidator(_document)]],
        Field(
            min_length=1, max_length=MAX_INPUTS, validation_alias=AliasChoices("documents", "texts")
        ),
    ]
    top_n: Annotated[int, Field(ge=0)] = 0
    return_documents: bool = False


@dataclass(frozen=True)
class Texts(ABC):
    """A request as it leaves its sandbox."""

    model: str
    texts: Sequence[Text]

    @property
    def tokens(self) -> int:
        return sum(len(text.ids) for text in self.texts)

    @abstractmethod
    def reply(self, rows: Array) -> Iterator[str]:
        """The body, in pieces."""

    def _listing(self, key: str, entries: Iterable[Json]) -> Iterator[str]:
        usage = {"prompt_tokens": self.tokens, "total_tokens": self.tokens}
        yield dump({"object": "list", "model": self.model, "usage": usage})[:-1] + f',"{key}":['
        for at, entry in enumerate(entries):
            yield "," * bool(at) + dump(entry)
        yield "]}"


@dataclass(frozen=True)
class _Embeddings(Texts):
    is_base64: bool
    dimensions: int | None
    normalises: bool

    def reply(self, rows: Array) -> Iterator[str]:
        rows = rows[:, : self.dimensions]
        rows = normalised(rows) if self.dimensions and self.normalises else rows
        vectors = (
            base64.b64encode(row.tobytes()).decode() if self.is_base64 else row.tolist()
            for row in rows.astype("<f4")
        )
        entries = (
            {"object": "embedding", "index": i, "embedding": v} for i, v in enumerate(vectors)
        )
        return self._listing("data", entries)


@dataclass(frozen=True)
class _Ranking(Texts):
    top_n: int | None
    documents: Sequence[str]
    """Empty unless they are to be returned."""

    def reply(self, rows: Array) -> Iterator[str]:
        def entry(at: int) -> Json:
            shown = {"document": {"text": self.documents[at]}} if self.documents else {}
            return {"index": at, "relevance_score": float(rows[at, 0]), **shown}

        best = np.argsort(-rows[:, 0], kind="stable")[: self.top_n]
        return self._listing("results", map(entry, best.tolist()))


def prepare_embeddings(fields: Json, preparer: Preparer, _: Supplied) -> Texts:
    request, model = checked(_EmbeddingRequest, fields), preparer.model
    (width,) = (buffer.width for buffer in model.outline.buffers if buffer.kind == "output")
    if (request.dimensions or 0) > width:
        raise ApiError(f"dimensions: this model has {width:,}", param="dimensions")
    inputs = [(each,) if isinstance(each, str) else each for each in request.input]
    texts = _encoded(preparer, inputs, request, "input")
    shortened = None if request.dimensions == width else request.dimensions
    normalises = bool(model.recipe and model.recipe.normalises)
    is_base64 = request.encoding_format == "base64"
    return _Embeddings(model.name, texts, is_base64, shortened, normalises)


def prepare_ranking(fields: Json, preparer: Preparer, _: Supplied) -> Texts:
    request = checked(_RerankRequest, fields)
    pairs = [(request.query, document) for document in request.documents]
    texts = _encoded(preparer, pairs, request, "documents")
    shown = request.documents if request.return_documents else ()
    return _Ranking(preparer.model.name, texts, request.top_n or None, shown)


def _encoded(
    preparer: Preparer,
    inputs: Sequence[tuple[str, ...] | list[int]],
    cutting: _Cutting,
    param: str,
) -> list[Text]:
    spend(TOKENIZING._replace(param=param))
    tokenizer, recipe = preparer.model.tokenizer, preparer.model.recipe
    assert recipe
    limit, asked = recipe.max_tokens, cutting.truncate_prompt_tokens
    cut_to = min(asked, limit) if asked > 0 else limit if asked or cutting.truncate else None

    def name_of(at: int) -> str:
        return f"the query with {param}[{at}]" if param == "documents" else f"{param}[{at}]"

    def parts_of(at: int, given: Sequence[str]) -> list[str]:
        parts = [recipe.prompt + given[0], *given[1:]]
        parts = [part.lower() if recipe.lowers_case else part for part in parts]
        if not cut_to and any(tokenizer.is_far_over(part, limit) for part in parts):
            raise _too_long(name_of(at), f"{sum(map(len, parts)):,} characters", limit, param)
        return parts

    as_text = [parts_of(at, given) for at, given in enumerate(inputs) if isinstance(given, tuple)]
    texts, total = [], 0
    with closing(tokenizer.encode_segments(as_text, cut_to)) as encoded:
        for at, given in enumerate(inputs):
            if isinstance(given, list):
                ids, segments = given[:cut_to], [0] * len(given[:cut_to])
            else:
                ids, segments = next(encoded)
            if cut_to and len(ids) > cut_to:
                message = f"{cut_to} cannot hold this model's special tokens"
                raise ApiError(f"truncate_prompt_tokens: {message}", param="truncate_prompt_tokens")
            if len(ids) > limit:
                raise _too_long(name_of(at), f"{len(ids):,} tokens", limit, param)
            if not ids:
                raise ApiError(f"{name_of(at)} is empty", param=param)
            if (total := total + len(ids)) > MAX_TOKENS:
                raise ApiError(
                    f"{param} is over the limit of {MAX_TOKENS:,} tokens; split it", param=param
                )
            preparer.check_ids(ids, param)
            texts.append(Text(np.array(ids, np.int32), np.array(segments, np.int32)))
    return texts


def _too_long(name: str, size: str, limit: int, param: str) -> ApiError:
    return ApiError(
        f"{name} has {size}, and this model's maximum context length is {limit} tokens; "
        'shorten it, or send "truncate": true',
        param=param,
        code="context_length_exceeded",
    )
