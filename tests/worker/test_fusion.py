"""Which nodes share a dispatch. Whatever fuses or does not, the results are NumPy's."""

import random
from itertools import chain

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lahar.worker.kernels.fusion import fuse
from support.gpu import F16, F32, RandomGraph, compare, groups_of, narrowed

WIDTH = 32
HEAD_NORMS = [(8, 0.1), (8, 0.1)]


class Block(RandomGraph):
    def __init__(self):
        super().__init__()
        self.input("x", ("tokens", WIDTH))

    def node(self, name, op, *operands, **params):
        return self.apply(op, *operands, name=name, **params)

    def project(self, name, x="x", type="f32", rows=WIDTH):
        return self.node(name, "dmmv", x, self.matrix(f"{name}.w", type, rows, WIDTH))

    def norm(self):
        return self.node("norm", "rms_norm_mul", "x", self.gain("gain", WIDTH))

    def gated(self, op="swiglu", up_type="f32"):
        x = self.norm()
        return self.node("y", op, self.project("gate", x), self.project("up", x, up_type))

    def attend(self, k_style="halves", k_frequencies="f", cached=None, biased="", normed=()):
        """`biased` names parts, and `normed` gives the first few a gain's length and an eps."""
        parts = {name: self.project(name) for name in "qkv"}
        for name in biased:
            bias = self.weight(f"{name}.bias", self.normal(WIDTH))
            parts[name] = self.node(f"{name}_bias", "add", parts[name], bias)
        for name, (length, eps) in zip("qk", normed, strict=False):
            gain = self.gain(f"{name}.gain", length)
            parts[name] = self.node(f"{name}_norm", "rms_norm_mul", parts[name], gain, eps=eps)
        cached = cached or ("k_rope", parts["v"])
        for name in "fg":
            self.weight(name, self.rng.uniform(0, 1, 4))
        self.node("q_rope", "rope", parts["q"], "f")
        self.node("k_rope", "rope", parts["k"], k_frequencies, style=k_style)
        keys = self.node("k_write", "kv_cache_write", cached[0], self.state("keys", WIDTH))
        values = self.node("v_write", "kv_cache_write", cached[1], self.state("values", WIDTH))
        return self.node("y", "flash_attn", "q_rope", keys, values, head_dim=8)

    def fused_on(self, gpu, tolerance=F32):
        """The groups of more than one node."""
        self.output("y")
        (job,) = compare(gpu, self, [(2, {"x": self.normal(2, WIDTH)})], tolerance)
        groups = groups_of(self, job)
        assert sorted(chain(*groups)) == sorted(node.name for node in self.nodes)
        return [" ".join(group) for group in groups if len(group) > 1]


@pytest.fixture
def block():
    return Block()


@pytest.mark.parametrize(
    ("output", "fused"),
    [
        ("y", ["norm gate up y"]),
        ("norm", ["gate up y"]),
        ("gate", ["norm gate up"]),
        ("up", ["norm gate up"]),
    ],
)
def test_an_output_is_never_fused_away(float_gpu, block, output, fused):
    block.gated()
    block.output(output)
    assert block.fused_on(float_gpu) == fused


@pytest.mark.parametrize("domain", ["gpu_compute", "cpu_host"])
def test_nor_is_what_a_later_node_reads(float_gpu, block, domain):
    block.gated()
    block.output(block.node("later", "copy", "norm", domain=domain))
    assert block.fused_on(float_gpu) == ["gate up y"]


@pytest.mark.parametrize(
    ("op", "fused"), [("geglu", ["norm gate up y"]), ("sigmoid_mul", ["norm gate up"])]
)
def test_the_other_gated_ops(float_gpu, block, op, fused):
    block.gated(op)
    assert block.fused_on(float_gpu) == fused


def test_quantised_and_plain_matrices_stay_apart(float_gpu, block):
    block.gated(up_type="q8_0")
    assert block.fused_on(float_gpu) == ["norm gate"]


def test_sliced_matrices_stay_apart(float_gpu, block):
    block.gated()
    assert block.fused_on(narrowed(float_gpu, max_binding_bytes=2048)) == ["norm gate"]


def test_an_activation_after_a_bias(float_gpu, block):
    biased = block.node("biased", "add", block.project("p"), block.gain("bias", WIDTH))
    block.node("y", "elementwise", biased, function="gelu")
    assert block.fused_on(float_gpu) == ["p biased y"]


def test_a_sliced_matrix_keeps_its_norm_and_residual(float_gpu, block):
    block.node("y", "add", block.project("p", block.norm()), "x")
    assert block.fused_on(narrowed(float_gpu, max_binding_bytes=1500)) == ["norm p y"]


def test_a_declared_dependency_inside_a_pattern_breaks_it(float_gpu, block):
    block.gated()
    block.add_dependency(block.node_id("up"), block.node_id("gate"))
    assert block.fused_on(float_gpu) == ["norm gate"]


def test_a_host_sync_inside_a_pattern_breaks_it(float_gpu, block):
    block.gated()
    block.set_host_sync(block.node_id("norm"))
    assert block.fused_on(float_gpu) == ["gate up y"]


@pytest.mark.parametrize(
    ("operands", "fused"),
    [(("p", "x"), ["p y"]), (("x", "p"), ["p y"]), (("p", "p"), []), (("p", "bias"), ["p y"])],
    ids=str,
)
def test_what_is_added_is_a_residual_or_a_bias(float_gpu, block, operands, fused):
    block.project("p")
    block.gain("bias", WIDTH)
    block.node("y", "add", *operands)
    assert block.fused_on(float_gpu) == fused


def test_a_norm_that_is_also_the_residual_is_kept(float_gpu, block):
    block.node("y", "add", block.project("p", block.norm()), "norm")
    assert block.fused_on(float_gpu) == ["p y"]


def test_a_norm_that_is_also_the_matrix_is_kept(float_gpu):
    graph = RandomGraph()
    normed = graph.apply("rms_norm_mul", graph.input("x", (3, WIDTH)), graph.gain("gain", WIDTH))
    graph.output(graph.apply("matmul", normed, normed))
    (job,) = compare(float_gpu, graph, [(1, {"x": graph.normal(3, WIDTH)})], F32)
    assert len(groups_of(graph, job)) == 2


def test_qkv_fuses_with_its_rotations_and_writes(float_gpu, block):
    block.attend()
    assert block.fused_on(float_gpu, F16) == ["q k v q_rope k_rope k_write v_write"]


@pytest.mark.parametrize(
    "between",
    [{"biased": "qkv"}, {"normed": HEAD_NORMS}, {"biased": "vq", "normed": HEAD_NORMS[:1]}],
)
def test_biases_and_head_norms_take_a_second_kernel(float_gpu, block, between):
    block.attend(**between)
    matrices, heads = block.fused_on(float_gpu, F16)
    assert (matrices, set(heads.split())) == ("q k v", {node.name for node in block.nodes[3:-1]})


def test_qkv_fuses_without_writes_that_are_not_its_own(float_gpu, block):
    block.attend(cached="vv")
    assert block.fused_on(float_gpu, F16) == ["q k v q_rope k_rope", "k_write v_write"]


@pytest.mark.parametrize(
    ("change", "heads"),
    [
        ({"k_style": "pairs"}, ["k_rope k_write v_write"]),
        ({"k_frequencies": "g"}, ["k_rope k_write v_write"]),
        ({"cached": ("k", "v")}, ["q_rope k_rope k_write"]),
        ({"normed": [(8, 0.1), (8, 0.2)]}, ["q_norm q_rope", "k_norm k_rope k_write v_write"]),
        ({"normed": [(16, 0.1), (16, 0.1)]}, ["q_rope k_rope k_write"]),
    ],
    ids=str,
)
def test_chains_share_a_dispatch_only_if_they_agree(float_gpu, block, change, heads):
    block.attend(**change)
    assert block.fused_on(float_gpu, F16) == ["q k v", *heads]


@pytest.mark.parametrize("output", ["q", "k", "v", "k_rope"])
def test_qkv_keeps_its_outputs(float_gpu, block, output):
    block.attend()
    block.output(output)
    is_final = output in ("v", "k_rope")
    assert block.fused_on(float_gpu, F16)[0] == "q k v" + " q_rope k_rope" * is_final


def test_two_products_that_are_added_do_not_wait_for_each_other(float_gpu, block):
    block.node("y", "add", block.project("a"), block.project("b"))
    assert block.fused_on(float_gpu) == ["b y"]


@pytest.mark.parametrize("op", ["add", "swiglu"])
def test_a_norm_takes_what_follows_it(float_gpu, block, op):
    block.node("y", "mul", block.node("ending", op, "x", block.norm()), block.gain("factor", 1))
    assert block.fused_on(float_gpu) == ["norm ending y"]


def in_any_order(graph, draw):
    waits, order, left = graph.dependencies(), [], list(graph.nodes)
    while left:
        done = {node.id for node in order}
        order.append(draw.choice([node for node in left if done.issuperset(waits[node.id])]))
        left.remove(order[-1])
    return order


@given(st.integers())
def test_the_order_of_the_nodes_does_not_decide_the_groups(seed):
    block = Block()
    x = block.node(
        "sum", "add", "x", block.project("o", block.attend(biased="qkv", normed=HEAD_NORMS))
    )
    gate, up = (block.project(name, x) for name in ("gate", "up"))
    block.node("out", "add", block.project("down", block.node("gated", "swiglu", gate, up)), x)
    block.project("aside", block.norm())

    def groups(nodes):
        found = fuse(nodes, block.buffers, {"out", "aside"}, lambda _: True)
        return {frozenset(node.name for node in group.nodes) for group in found}

    assert groups(in_any_order(block, random.Random(seed))) == groups(block.nodes)
    assert len(groups(block.nodes)) == 7


@given(st.integers())
def test_any_graph_is_grouped_in_an_order_that_it_can_run_in(seed):
    block, draw, names = Block(), random.Random(seed), ["x"]
    operands = {"rms_norm_mul": block.gain("gain", WIDTH), "rope": block.gain("f", 4)}
    operands["dmmv"] = block.matrix("w", "f32", WIDTH, WIDTH)
    for op in draw.choices([*operands, "dmmv", "dmmv", "add", "swiglu"], k=25):
        first, second = draw.choices(names[-4:], k=2)
        names.append(block.apply(op, first, operands.get(op, second)).name)
    known = {"x", "gain", "f", "w"}
    for group in fuse(block.nodes, block.buffers, {names[-1]}, lambda _: True):
        known.update(node.name for node in group.nodes)
        assert known.issuperset(name for node in group.nodes for name in node.inputs)
    assert known.issuperset(names)
