import numpy as np
import pytest

from lahar.protocol.errors import GraphError
from lahar.protocol.graph import Graph
from lahar.worker.vulkan.device import ShaderLimits
from support.custom import (
    AFFINE,
    COPY,
    add_affine,
    affine,
    affine_graph,
    convolution_graph,
    patched,
)
from support.gpu import F32, LIMITS, RandomGraph, assert_close, load, narrowed, run_of, run_steps

ENTRY_POINT, CAPABILITY = 15, 17
X = np.arange(24, dtype=np.float32).reshape(3, 8)


def test_bindings_push_and_constants_reach_the_kernel(gpu):
    jobs = run_steps(gpu, affine_graph(), [(n, {"x": X[:n]}) for n in (3, 1)])
    for job, rows, padded in zip(jobs, (3, 1), (4, 1), strict=True):
        assert_close(job.values["affine"], affine(X[:rows]), 0)
        (dispatch,) = job.dispatches
        assert (dispatch.kernel, dispatch.threads_per_workgroup) == ("custom.affine", 5)
        assert dispatch.workgroups == (padded, 1, 1)


def test_it_runs_between_other_nodes(float_gpu):
    graph = RandomGraph()
    matrix = graph.normal(8, 8)
    weight = graph.weight("w", matrix)
    first = add_affine(graph, graph.apply("matmul", graph.input("x", ("tokens", 8)), weight))
    second = add_affine(graph, graph.apply("select_rows", first), name="second")
    graph.output(graph.apply("matmul", second, weight, name="y"))
    steps = [([run_of(3, sampled=sampled)], {"x": X}) for sampled in (2, 0)]
    some, none = run_steps(float_gpu, graph, steps)
    assert_close(some.values["y"], affine(affine(X[1:] @ matrix.T)) @ matrix.T, F32)
    assert none.values["y"].shape == (0, 8)


def test_integers_and_another_entry_point(gpu):
    name = int.from_bytes(b"copy", "little")
    renamed = patched(COPY, ENTRY_POINT, lambda words: [*words[:2], name, *words[3:]])
    graph = Graph()
    settings = {"shape": (12,), "type": "i32", "workgroups": (2,), "entry_point": "copy"}
    graph.output(graph.custom(renamed, graph.input("x", (12,), "i32"), name="y", **settings))
    x = np.arange(-6, 6, dtype=np.int32)
    assert_close(run_steps(gpu, graph, [(1, {"x": x})])[0].values["y"], x, 0)


def test_a_kernel_lives_as_long_as_a_graph_holds_it(gpu):
    def held():
        return [kernel for kernel in gpu.device.pipelines._pipelines if kernel.name == "custom"]

    with load(gpu, affine_graph()) as outer:
        with load(gpu, affine_graph()):
            assert len(held()) == 1
        assert_close(outer.step([run_of(3)], {"x": X}).values["affine"], affine(X), 0)
    assert not held()


@pytest.mark.parametrize(
    ("constants", "complaint"),
    [
        ({0: 64, 1: 64}, r"workgroup of \[64, 64, 1\], but .* threads in all"),
        ({0: 8, 1: 8, 2: 96}, "takes 160,000 bytes of shared memory"),
    ],
)
def test_a_kernel_past_the_devices_limits_is_refused_at_load(gpu, constants, complaint):
    with pytest.raises(GraphError, match=f"node 'convolution'.*{complaint}"):
        run_steps(gpu, convolution_graph(constants), [])


def test_what_a_lesser_device_lacks_is_named(gpu):
    lesser = narrowed(gpu)
    lesser.device.shader_limits = ShaderLimits((128, 128, 64), 256, subgroup_operations=0b10001)
    arithmetic = patched(AFFINE, CAPABILITY, lambda _: [63])
    with pytest.raises(GraphError, match=r"GroupNonUniformArithmetic, which .* lacks"):
        run_steps(lesser, affine_graph(spirv=arithmetic), [])
    with pytest.raises(GraphError, match=r"allows at most \[128, 128, 64\]"):
        run_steps(lesser, convolution_graph({0: 1, 1: 129}), [])


def test_more_tokens_than_an_axis_has_workgroups(gpu):
    limits = LIMITS.model_copy(update={"step_tokens": 65536})
    with pytest.raises(GraphError, match="lower step_tokens"):
        run_steps(gpu, affine_graph(), [], limits=limits)


def test_numpy_cannot_run_it():
    with pytest.raises(GraphError, match="needs a Vulkan device"):
        run_steps(None, affine_graph(), [])
