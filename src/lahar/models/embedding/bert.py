"""BERT, RoBERTa and XLM-RoBERTa. They differ in their heads, and in how positions are counted."""

import re
from collections.abc import Mapping

import numpy as np

from lahar.models.builder import BaseBuilder
from lahar.models.checkpoint import Tensor, Tensors, Weight
from lahar.models.embedding.recipe import Recipe
from lahar.models.layouts import narrowed, weights_among
from lahar.models.safetensors_file import Stored
from lahar.models.settings import Settings
from lahar.models.tensors import Tensor as Computed
from lahar.models.tensors import Value, Writer
from lahar.protocol.errors import ModelError
from lahar.protocol.graph import Buffer, TensorType

_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}
_IGNORED = re.compile(r"cls\.|lm_head\.|embeddings\.(position|token_type)_ids$")
_HEADS = ("pooler.", "classifier.")
_OLD_NAMES = {"gamma": "weight", "beta": "bias"}
_PLANNED_TEXTS = 8


def encoder_tensors(stored: Stored, recipe: Recipe) -> Mapping[str, Weight]:
    """The layers' matrices are in f16, which the fastest kernels need."""
    found: Tensors = {}
    for whole, tensor in stored.items():
        stem, _, last = re.sub(r"^(bert|roberta)\.", "", whole).rpartition(".")
        name = f"{stem}.{_OLD_NAMES.get(last, last)}"
        if _IGNORED.match(name) or (recipe.task == "embed" and name.startswith(_HEADS)):
            continue
        found[name] = tensor
        if isinstance(tensor, Tensor) and name.startswith("encoder.") and len(tensor.shape) == 2:
            found[name] = narrowed(tensor) if tensor.type is TensorType.F32 else tensor
    return weights_among(found)


class Encoder:
    """Its inputs are those that `batches.step_for` gives."""

    def __init__(self, model: BaseBuilder, config: Settings, recipe: Recipe) -> None:
        config.expect("position_embedding_type", "absolute")
        config.expect("is_decoder", False)
        config.expect("hidden_act", *_ACTIVATIONS)
        self._model, self._config, self._recipe = model, config, recipe
        self._writer = Writer(model.graph)
        self._hidden = config.count("hidden_size")

    def build(self) -> None:
        config, writer, graph = self._config, self._writer, self._model.graph
        x = self._embeddings()
        lengths = _value(graph.input("lengths", ("batch",), "i32"))
        for writer.layer in range(config.count("num_hidden_layers")):
            name = f"encoder.layer.{writer.layer}"
            x = self._residual(f"{name}.attention.output", x, self._attention(name, x, lengths))
            up = self._linear(f"{name}.intermediate.dense", x, config.count("intermediate_size"))
            activation = _ACTIVATIONS[config.get("hidden_act", str, "gelu")]
            x = self._residual(f"{name}.output", x, writer.map(activation, up))
        writer.layer = None
        pooled = self._pooled(x)
        graph.output(
            writer.buffer(self._score(pooled) if self._recipe.task == "rerank" else pooled)
        )
        graph.set_assumed_sizes(
            {"batch": _PLANNED_TEXTS, "length": min(self._recipe.max_tokens, 512)}
        )
        self._model.check_all_used(config.get("model_type", str))

    def _embeddings(self) -> Value:
        def looked_up(ids: str, table: str, rows: int) -> Value:
            self._writer.prefix = name = f"embeddings.{table}_embeddings"
            matrix = self._model.matrix(f"{name}.weight", rows, self._hidden)
            return self._writer.apply("embed", self._input(ids, "i32"), _value(matrix))

        words = looked_up("ids", "word", self._config.count("vocab_size"))
        x = self._writer.apply(
            "add", words, looked_up("segments", "token_type", self._recipe.segments)
        )
        places = looked_up("positions", "position", self._config.count("max_position_embeddings"))
        return self._norm("embeddings", self._writer.apply("add", x, places))

    def _attention(self, layer: str, x: Value, lengths: Value) -> Value:
        writer, heads = self._writer, self._config.count("num_attention_heads")
        if self._hidden % heads:
            raise self._config.invalid("num_attention_heads", "a divisor of hidden_size")
        width = self._hidden // heads

        def by_head(part: str) -> Value:
            whole = self._linear(f"{layer}.attention.self.{part}", x, self._hidden)
            split = writer.reshape(whole, ("batch", "length", heads, width))
            if not (spare := -width % 8):
                return split
            sides = {"before": (0, 0, 0, 0), "after": (0, 0, 0, spare)}
            return writer.apply("pad", split, np.zeros(1, np.float32), **sides)

        operands = [*map(by_head, ("query", "key", "value")), lengths]
        writer.prefix = f"{layer}.attention"
        mixed = writer.apply("self_attention", *operands, scale=width**-0.5)
        return writer.reshape(writer.slice(mixed, 3, 0, width), x.shape)

    def _pooled(self, x: Value) -> Value:
        writer, shares = self._writer, self._input("pooling", "f32")
        writer.prefix = "pooled"
        pooled: Value
        if self._recipe.pooling == "max":
            masked = writer.map("add", x, writer.reshape(shares, ("batch", "length", 1)))
            pooled = writer.reduce("max", masked, [1])
        else:
            pooled = writer.apply(
                "batched_matmul", writer.reshape(shares, ("batch", 1, "length")), x
            )
        return writer.reshape(pooled, ("batch", self._hidden))

    def _score(self, first: Value) -> Value:
        is_roberta = self._recipe.padding_id is not None
        dense, out = (
            ("classifier.dense", "classifier.out_proj")
            if is_roberta
            else ("pooler.dense", "classifier")
        )
        if (labels := self._model.rows_of(f"{out}.weight")) != 1:
            raise ModelError(f"{self._config.origin}: a reranker has one label, not {labels}")
        return self._linear(
            out, self._writer.map("tanh", self._linear(dense, first, self._hidden)), 1
        )

    def _residual(self, name: str, x: Value, inner: Value) -> Value:
        projected = self._linear(f"{name}.dense", inner, self._hidden)
        return self._norm(name, self._writer.apply("add", projected, x))

    def _linear(self, name: str, x: Value, rows: int) -> Value:
        self._writer.prefix = name
        matrix = self._model.matrix(f"{name}.weight", rows, int(x.shape[-1]))
        bias = self._model.vector(f"{name}.bias", rows)
        return self._writer.apply(
            "add", self._writer.apply("dmmv", x, _value(matrix)), _value(bias)
        )

    def _norm(self, owner: str, x: Value) -> Value:
        self._writer.prefix = name = f"{owner}.LayerNorm"
        gain, bias = (
            _value(self._model.vector(f"{name}.{p}", self._hidden)) for p in ("weight", "bias")
        )
        eps = self._config.number("layer_norm_eps", 1e-12)
        return self._writer.apply("layer_norm", x, gain, bias, eps=eps)

    def _input(self, name: str, type: str) -> Value:
        return _value(self._model.graph.input(name, ("batch", "length"), type))


def _value(buffer: Buffer) -> Computed:
    return Computed(buffer, buffer.shape)
