"""ONNX's own node tests, for every op that the importer claims."""

import re
import warnings
from collections import Counter
from contextlib import nullcontext

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from lahar import Graph, GraphError
from lahar.models.onnx import CLAIMED_OPS
from lahar.protocol.client.arrays import input_arrays
from lahar.worker.gpu.backend import open_gpu
from lahar.worker.vulkan.info import choose_device
from support.gpu import narrowed, run_steps
from support.tools import ROOT

TYPES = {"float32", "float64", "int32", "int64", "bool"}
# The tests give these as inputs, where exporters write constants: each op's first such input.
CONSTANT_FROM = {"ConstantOfShape": 0, "Range": 0, "Dropout": 1, "CumSum": 1, "Pad": 1, "Tile": 1}
CONSTANT_FROM |= dict.fromkeys(["Reshape", "Expand", "Slice", "Split", "Squeeze", "Unsqueeze"], 1)
REFUSALS = "|".join(
    [
        "three dimensions",
        "further output",
        "select_last_index|reverse = |exclusive = |batch_dims = ",
        "training",
        "only matrices",
    ]
)


@pytest.fixture(scope="module")
def cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        found = collect_testcases(None)
    return [case for case in found if is_claimed(case)]


def arrays_of(values):
    return [numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in values]


def is_claimed(case):
    nodes, (inputs, outputs) = case.model.graph.node, case.data_sets[0]
    arrays = arrays_of([*inputs, *outputs])
    are_plain = all(
        isinstance(x, np.ndarray | np.generic) and x.dtype.name in TYPES for x in arrays
    )
    is_op = len(nodes) == 1 and nodes[0].op_type in CLAIMED_OPS and not nodes[0].domain
    tensors = [arrays[0], *arrays_of(outputs)]
    return is_op and are_plain and all(x.size for x in tensors) and "_expanded" not in case.name


def check(gpu, case, path):
    (model := onnx.ModelProto()).CopyFrom(case.model)
    inputs, outputs = map(arrays_of, case.data_sets[0])
    (node,), values = (
        model.graph.node,
        dict(zip((x.name for x in model.graph.input), inputs, strict=True)),
    )
    first = CONSTANT_FROM.get(node.op_type, 1 if node.op_type.startswith("Reduce") else 99)
    for name in filter(None, node.input[first:]):
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(values.pop(name)), name))
    model.opset_import[0].version = max(7, model.opset_import[0].version)
    onnx.save(model, path)
    graph = Graph.from_onnx(path)
    (job,) = run_steps(gpu, graph, [(1, input_arrays(graph.buffers, values))])
    for output, expected in zip(model.graph.output, outputs, strict=True):
        found, expected = job.values[output.name], np.atleast_1d(expected)
        assert (found.shape, found.dtype.kind == "f") == (
            expected.shape,
            expected.dtype.kind == "f",
        )
        np.testing.assert_allclose(found, expected, case.rtol, max(case.atol, 1e-5))


@pytest.mark.parametrize("device", ["cpu", "auto"])
def test_each_gives_its_result_or_is_refused_by_name(cases, tmp_path, monkeypatch, device):
    monkeypatch.setenv("GALLIVM_PERF", "nopt")
    passed, refused, failed = Counter(), [], {}
    opened = nullcontext() if device == "cpu" else open_gpu(lambda all: choose_device(all, device))
    with opened as gpu:
        for case in cases:
            try:
                check(gpu and narrowed(gpu), case, tmp_path / "m.onnx")
                passed[case.model.graph.node[0].op_type] += 1
            except (GraphError, AssertionError) as error:
                is_refusal = isinstance(error, GraphError) and re.search(REFUSALS, str(error))
                refused.append(case.name) if is_refusal else failed.update(
                    {case.name: str(error)[:300]}
                )
    assert not failed, "\n".join(f"{name}: {why}" for name, why in failed.items())
    assert not CLAIMED_OPS - passed.keys()
    manual = (ROOT / "docs" / "onnx.md").read_text()
    assert f"{passed.total()} pass, and {len(refused)} are refused" in manual
    assert not [op for op in CLAIMED_OPS if not re.search(rf"\b{op}\b", manual)]
