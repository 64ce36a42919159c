"""Random graphs of general ops, on Vulkan against NumPy."""

import math

import numpy as np
import pytest

from support.gpu import (
    RandomGraph,
    compare,
    compare_variants,
    narrowed,
    run_of,
    slow,
)


class Chain(RandomGraph):
    """Each method adds an op to `x`, whose first axis is named and whose others are fixed."""

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def constant(self, *shape):
        return self.weight(
            f"w{len(self.buffers)}", self.normal(*shape) / math.prod(shape[1:]) ** 0.5
        )

    def axis(self, x):
        return int(self.rng.integers(1, len(x.shape)))

    def unary(self, x):
        function = self.pick("relu", "gelu", "gelu_tanh", "sigmoid", "tanh", "erf", "neg", "abs")
        return self.apply("elementwise", x, function=function)

    def binary(self, x):
        shape = [self.pick(1, size) for size in x.shape[self.axis(x) :]]
        other = self.pick(self.constant(*shape), self.unary(x))
        return self.apply("elementwise", x, other, function=self.pick("add", "mul", "max"))

    def transpose(self, x):
        order = self.rng.permutation(np.arange(1, len(x.shape))).tolist()
        return self.apply("transpose", x, order=(0, *order))

    def reshape(self, x):
        count = math.prod(x.shape[1:])
        first = self.pick(*(n for n in range(1, count + 1) if count % n == 0))
        return self.apply(
            "reshape", x, shape=("batch", first, *self.pick((), (1,)), count // first)
        )

    def strided_slice(self, x):
        steps = [self.pick(1, 2, -1) for _ in x.shape[1:]]
        kept = [range(size)[::step] for size, step in zip(x.shape[1:], steps, strict=True)]
        starts, counts = (0, *(each[0] for each in kept)), ("batch", *map(len, kept))
        return self.apply("strided_slice", x, starts=starts, counts=counts, steps=(1, *steps))

    def concat(self, x):
        return self.apply("concat", x, self.unary(x), axis=self.axis(x))

    def pad(self, x):
        before, after = ((0, *(self.pick(0, 1, 2) for _ in x.shape[1:])) for _ in range(2))
        return self.apply("pad", x, self.constant(1), before=before, after=after)

    def gather(self, x):
        size = x.shape[axis := self.axis(x)]
        indices = self.weight(
            f"i{len(self.buffers)}", self.rng.integers(-size, size, 9), as_i32=True
        )
        return self.apply("gather", x, indices, axis=axis)

    def reduce(self, x):
        reduced = self.apply("reduce", x, function=self.pick("mean", "max"), axis=self.axis(x))
        return self.apply("elementwise", x, reduced, function="add")

    def layer_norm(self, x):
        return self.apply("layer_norm", x, *(self.constant(x.width) for _ in range(2)), eps=0.1)

    def batched_matmul(self, x):
        columns = self.pick(1, 7, 32, 70)
        operands = self.constant(columns, x.width), *self.pick((), (self.constant(columns),))
        return self.binary(self.apply("batched_matmul", x, *operands, transposed=1))

    def sliding(self, x):
        window = [self.pick(1, 2, 3) for _ in x.shape[2:]]
        strides, dilations = (tuple(self.pick(1, 2) for _ in window) for _ in range(2))
        pads = (*(self.pick(0, n // 2) for n in window), *(2 * n - 2 for n in window))
        return tuple(window), {"strides": strides, "dilations": dilations, "pads": pads}

    def conv(self, x):
        window, params = self.sliding(x)
        groups = self.pick(*(n for n in (1, 2, 3, x.shape[1]) if x.shape[1] % n == 0))
        count = groups * self.pick(1, 2, 5)
        operands = self.constant(count, x.shape[1] // groups, *window), self.constant(count)
        return self.unary(self.apply("conv", x, *operands, groups=groups, **params))

    def pool(self, x):
        """A window of only padding has no mean, so most of the padding becomes values first."""
        window, params = self.sliding(x)
        before, after = params["pads"][: len(window)], params["pads"][len(window) :]
        x = self.apply("pad", x, self.constant(1), before=(0,) * len(x.shape), after=(0, 0, *after))
        return self.apply(
            "pool", x, function="mean", window=window, **params | {"pads": before * 2}
        )


MOVES = [Chain.transpose, Chain.reshape, Chain.strided_slice, Chain.concat, Chain.pad, Chain.gather]
SUMS = [Chain.binary, Chain.reduce, Chain.layer_norm, Chain.batched_matmul, Chain.conv, Chain.pool]


@pytest.mark.parametrize("seed", [*range(3), *map(slow, range(3, 100))])
def test_random_graphs(gpu, seed):
    graph = Chain(seed)
    shape = graph.rng.integers(2, 13, graph.pick(2, 3)).tolist()
    x = graph.input("x", ("batch", *shape))
    for add in graph.rng.permutation(MOVES + SUMS):
        x = add(graph, x)
        if graph.rng.random() < 0.3:
            graph.output(graph.apply("reshape", x, shape=("batch", math.prod(x.shape[1:]))))
    graph.output(graph.apply("reshape", x, shape=("batch", math.prod(x.shape[1:]))))
    steps = [([run_of(1, sizes={"batch": n})], {"x": graph.normal(n, *shape)}) for n in (1, 3)]
    compare(gpu, graph, steps, 1e-4)


@pytest.mark.parametrize("op", ["conv", slow("batched_matmul"), slow("transposed")])
def test_each_tiling_with_the_inner_axis_split(wide_gpu, op):
    graph = Chain()
    x = graph.input("x", ("batch", 26, 9, 133))
    if op == "conv":
        sliding = {"strides": (2, 1), "dilations": (1, 2), "pads": (1, 0, 1, 3), "groups": 2}
        y = graph.apply("conv", x, graph.constant(74, 13, 3, 2), graph.constant(74), **sliding)
    else:
        matrix = graph.constant(*((70, 133) if op == "transposed" else (133, 70)))
        y = graph.apply(
            "batched_matmul", x, matrix, graph.constant(70), transposed=int(op == "transposed")
        )
    y = graph.apply("elementwise", y, graph.input("extra", y.shape), function="add")
    graph.output(graph.apply("elementwise", y, function="tanh"))
    inputs = {name: graph.normal(3, *graph.buffers[name].shape[1:]) for name in ("x", "extra")}
    steps = [([run_of(1, sizes={"batch": 3})], inputs)]
    (job,) = compare_variants(narrowed(wide_gpu, compute_units=128), graph, steps, 1e-4)
    assert job.dispatches[-1].kernel == "gemm_finish"
