import contextlib
import json
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lahar.protocol.errors import GraphError
from lahar.protocol.graph import Graph, OpCost
from lahar.protocol.graph.spirv import interface_of, parse
from lahar.protocol.graph.spirv.folding import fold
from lahar.shaders import shaders
from support.custom import (
    AFFINE,
    CONVOLUTION,
    COPY,
    add_affine,
    affine_graph,
    convolution_graph,
    patched,
)

CAPABILITY, DECORATE, MEMBER_DECORATE = 17, 71, 72
BLOCK, BUFFER_BLOCK, DESCRIPTOR_SET, OFFSET = 2, 3, 34, 35


def redecorated(old, *new):
    return patched(AFFINE, DECORATE, lambda words: [words[0], *new] if words[1] == old else words)


def test_analysis_takes_its_figures_from_the_kernel():
    graph = affine_graph(workgroups=("tokens", 3))
    (node,) = graph.analyze().nodes
    assert (graph.workgroups(0), graph.nodes[0].threads_per_workgroup) == ((1, 3, 1), 5)
    assert graph.cost(0) == OpCost(read_bytes=32, write_bytes=32, weight_bytes=16)
    assert node.total_bytes == 80


def test_it_is_saved_with_the_graph(tmp_path):
    graph = affine_graph(push=(np.int64(8), np.float32(2), 0.25, -3, 7))
    graph.save(tmp_path / "graph.json")
    loaded = Graph.load(tmp_path / "graph.json")
    loaded.validate()
    assert loaded.nodes == graph.nodes


def test_other_nodes_are_saved_as_before(tmp_path):
    graph = Graph()
    graph.apply("copy", graph.input("x", (1,)))
    graph.save(tmp_path / "graph.json")
    assert "kernel" not in (tmp_path / "graph.json").read_text()


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"spirv": b"#version 450\nvoid main() {}\n"}, "not SPIR-V; compile the source"),
        ({"spirv": b""}, "not SPIR-V"),
        ({"spirv": "affine.spv"}, "the bytes of a module"),
        ({"spirv": AFFINE + bytes(2**20)}, "at most 1 MiB"),
        ({"spirv": AFFINE[:4] + struct.pack("<I", 0x10700) + AFFINE[8:]}, "1.0 to 1.6"),
        ({"spirv": patched(AFFINE, CAPABILITY, lambda _: [10])}, "capability Float64"),
        (
            {"spirv": shaders()["attention_tiles"].code(), "constants": {}},
            "CooperativeMatrixKHR.*SPV_KHR_coop",
        ),
        ({"spirv": redecorated(DESCRIPTOR_SET, DESCRIPTOR_SET, 1)}, "must be in set 0"),
        ({"spirv": redecorated(BUFFER_BLOCK, BLOCK)}, "storage `buffer`, not a uniform"),
        (
            {
                "spirv": patched(
                    AFFINE,
                    MEMBER_DECORATE,
                    lambda w: [*w[:3], 124] if w[2:] == [OFFSET, 120] else w,
                )
            },
            "take 132 bytes; the limit is 128",
        ),
        ({"entry_point": "start"}, "no compute entry point 'start'; it has 'main'"),
        ({"bindings": None}, "take the bindings 0, 1, 2, but the module uses 2, 5, 11"),
        ({"bindings": (11, 2)}, "3 different numbers"),
        ({"bindings": (11, 11, 5)}, "3 different numbers"),
        ({"bindings": (5, 2, 11)}, "binding 5 is the operand 'x'.*declare it readonly"),
        ({"bindings": (12, 2, 5)}, "less than 12"),
        ({"gains": [1, 2, 3]}, "binding 2 takes at least 16 bytes"),
        ({"push": (8,)}, r"1 values, but the module takes \(uint, float, float, int, int\)"),
        ({"push": (8.5, 2, 0, 0, 0)}, r"push\[0\] is of type uint, which cannot hold 8.5"),
        ({"push": (-1, 2, 0, 0, 0)}, "cannot hold -1"),
        ({"push": (8, 1e39, 0, 0, 0)}, r"push\[1\] is of type float"),
        ({"constants": {9: 1}}, "no constant_id 9; it has 1, 2, 3, 7"),
        ({"constants": {1: 2}}, "constant 1 is of type bool"),
        ({"constants": {7: 0}}, "size below 1"),
        ({"workgroups": (65536,)}, "65535"),
        ({"workgroups": (0,)}, "greater than 0"),
        ({"workgroups": 4}, "one to three counts"),
        ({"workgroups": (1, 1, 1, 1)}, "one to three counts"),
        ({"workgroups": ("sampled",)}, "must have 'sampled' rows too"),
        ({"type": "f16"}, "f32 or i32"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_is_named_and_adds_nothing(changes, complaint):
    graph = Graph()
    with pytest.raises(GraphError, match=f"'affine'.*{complaint}"):
        add_affine(graph, graph.input("x", ("tokens", 8)), **changes)
    assert not graph.nodes
    assert "affine" not in graph.buffers


@pytest.mark.parametrize(
    ("operands", "complaint"),
    [
        (lambda g: [], "at least one operand"),
        (lambda g: [g.state("s", 8)], "the state 's'.*cannot be bound"),
        (lambda g: [g.stored_weight("w", (1, 32), "q8_0", "0" * 64)], "workers repack it"),
        (lambda g: [g.input("x", (1,))] * 12, "at most 11 operands"),
    ],
)
def test_operands_that_cannot_be_bound(operands, complaint):
    graph = Graph()
    with pytest.raises(GraphError, match=complaint):
        graph.custom(COPY, *operands(graph), shape=(1,), workgroups=(1,))


@pytest.mark.parametrize(
    ("edit", "complaint"),
    [
        (lambda node: node.pop("kernel"), "has no kernel"),
        (lambda node: node.update(op="add"), "only a custom node"),
        (lambda node: node.update(domain="cpu_host"), "only in the gpu_compute domain"),
        (lambda node: node.update(params={"a": 1}), "takes no parameters"),
        (lambda node: node.update(outputs=["x"], inputs=[]), "needs one activation or output"),
        (lambda node: node["kernel"].update(spirv="affine.spv"), "not base64"),
        (lambda node: node["kernel"].update(push=[]), "push has 0 values"),
    ],
)
def test_an_edited_file_is_checked_too(tmp_path, edit, complaint):
    affine_graph().save(path := tmp_path / "graph.json")
    document = json.loads(path.read_text())
    edit(document["graph"]["nodes"][0])
    path.write_text(json.dumps(document))
    graph = Graph.load(path)
    graph.analyze()
    with pytest.raises(GraphError, match=f"node 'affine'.*{complaint}"):
        graph.validate()


def test_a_misspelt_key_of_a_kernel_gets_a_suggestion(tmp_path):
    affine_graph().save(path := tmp_path / "graph.json")
    path.write_text(path.read_text().replace("entry_point", "entrypoint"))
    with pytest.raises(GraphError, match="entrypoint is unknown; did you mean 'entry_point'"):
        Graph.load(path)


def test_apply_points_to_custom():
    graph = Graph()
    with pytest.raises(GraphError, match=r"Graph\.custom"):
        graph.apply("custom", graph.input("x", (1,)))


def test_the_limit_on_all_of_a_graphs_spirv():
    source_continued = struct.pack("<I", 65000 << 16 | 2) + bytes(4 * 64999)
    graph, large = Graph(), AFFINE[:20] + 4 * source_continued + AFFINE[20:]
    x = graph.input("x", ("tokens", 8))
    for index in range(17):
        graph.output(add_affine(graph, x, large, name=str(index)))
    with pytest.raises(GraphError, match="at most 16 MiB of SPIR-V"):
        graph.validate()


def test_sizes_follow_the_constants():
    interface = interface_of(parse(CONVOLUTION, {0: 32, 1: 4, 2: 3}), "main")
    assert (interface.workgroup, interface.shared_bytes) == ((32, 4, 1), 38 * 10 * 4)


@pytest.mark.parametrize("name", ["attention", "attention_tiles", "tq_rotate", "sample", "softmax"])
def test_the_spirv_says_what_the_glsl_does(name):
    shader = shaders()[name]
    module = parse(shader.code(), {0: 64})
    interface = interface_of(module, "main")
    written = {slot for slot, binding in interface.bindings.items() if not binding.is_read_only}
    assert interface.bindings.keys() == set(shader.bindings.values())
    assert written == {shader.bindings[name] for name in shader.writes}
    assert interface.push.size == struct.calcsize("".join(shader.push.values()))
    assert interface.workgroup == (64, 1, 1)


@pytest.mark.parametrize(
    ("opcode", "operands", "expected"),
    [
        (130, (1, 2), -1),
        (135, (-7, 2), -3),
        (138, (-7, 2), -1),
        (139, (-7, 2), 1),
        (176, (-1, 1), 0),
        (177, (-1, 1), 1),
        (195, (-8, 1), -4),
    ],
)
def test_expressions_wrap_and_keep_their_signs(opcode, operands, expected):
    assert fold(opcode, [operand % 2**32 for operand in operands]) == expected % 2**32


def test_a_module_cut_anywhere_is_refused():
    for length in range(4, len(COPY)):
        with pytest.raises(GraphError, match="cut short"):
            parse(COPY[:length], {})


@given(
    st.lists(
        st.tuples(
            st.integers(0, len(CONVOLUTION) // 4 - 1),
            st.integers(0, 400) | st.integers(0, 2**32 - 1),
        ),
        max_size=40,
    )
)
def test_damage_raises_nothing_but_a_graph_error(changes):
    words = np.frombuffer(CONVOLUTION, "<u4").copy()
    for at, word in changes:
        words[at] = word
    with contextlib.suppress(GraphError):
        assert convolution_graph({0: 8, 1: 8}, words.tobytes()).node_count() == 1
