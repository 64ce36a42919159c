import contextlib
import struct

import gguf
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

from lahar.models import Model, gguf_file, safetensors_file
from lahar.models.checkpoint import f32_values
from lahar.models.files import LocalFile
from lahar.protocol.errors import ModelError
from support.models import finish_gguf, folder_to_gguf, tiny_checkpoint

quick = settings(derandomize=True, max_examples=150, deadline=None, database=None)
TYPES = ["F32", "F16", "BF16", "Q8_0", "Q4_0", "Q5_0", "Q4_K", "Q6_K"]


def read_gguf(path):
    return gguf_file.read_gguf(LocalFile(path))


def read_safetensors(path):
    return safetensors_file.read_tensors(LocalFile(path))


READERS = {"m.gguf": read_gguf, "model.safetensors": read_safetensors}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tiny_checkpoint(tmp_path_factory.mktemp("containers"), num_hidden_layers=1)
    folder_to_gguf(folder, folder / "m.gguf")
    return folder


def fresh(path):
    """Earlier examples may still map the file, so it is replaced and never overwritten."""
    path.unlink(missing_ok=True)
    return path


def gguf_of_types(path, names, alignment=32):
    out = gguf.GGUFWriter(path, "llama")
    out.add_custom_alignment(alignment)
    for name in names:
        type = gguf.GGMLQuantizationType[name]
        shape = gguf.quant_shape_to_byte_shape((3, 512), type)
        out.add_tensor(name, np.random.default_rng(0).integers(0, 256, shape, "B"), raw_dtype=type)
    return finish_gguf(out)


@pytest.mark.parametrize("alignment", [8, 32, 4096])
def test_gguf_tensors_are_those_that_the_gguf_package_reads(tmp_path, alignment):
    path = gguf_of_types(tmp_path / "m.gguf", TYPES, alignment)
    found = [
        (t.name, t.type.name, t.shape, bytes(t.data)) for t in read_gguf(path).tensors.values()
    ]
    assert found == [
        (t.name, t.tensor_type.name, (3, 512), t.data.tobytes())
        for t in gguf.GGUFReader(path).tensors
    ]


NUMBERS = {
    **{f"UINT{n}": st.integers(0, 2**n - 1) for n in (8, 16, 32, 64)},
    **{f"INT{n}": st.integers(-(2 ** (n - 1)), 2 ** (n - 1) - 1) for n in (8, 16, 32, 64)},
    **{f"FLOAT{n}": st.floats(width=n, allow_nan=False) for n in (32, 64)},
}
VALUES = st.one_of(
    st.tuples(st.just(gguf.GGUFValueType[name]), item | st.lists(item, min_size=1, max_size=5))
    for name, item in (NUMBERS | {"BOOL": st.booleans(), "STRING": st.text(max_size=9)}).items()
)


@quick
@given(st.lists(VALUES, max_size=5))
def test_gguf_metadata_is_what_the_gguf_package_wrote(folder, values):
    out = gguf.GGUFWriter(fresh(folder / "written"), "llama")
    for index, (type, value) in enumerate(values):
        types = (gguf.GGUFValueType.ARRAY, type) if isinstance(value, list) else (type,)
        out.add_key_value(f"key.{index}", value, *types)
    metadata = read_gguf(finish_gguf(out)).metadata.values
    for index, (_, value) in enumerate(values):
        found = metadata[f"key.{index}"]
        assert (found.decode() if isinstance(value, list) else found) == value


@quick
@given(
    st.dictionaries(
        st.text(max_size=9),
        st.tuples(
            st.sampled_from(["<f4", "<f2"]), st.lists(st.integers(1, 4), min_size=1, max_size=3)
        ),
        max_size=4,
    )
)
def test_safetensors_are_what_the_safetensors_package_wrote(folder, specs):
    rng = np.random.default_rng(0)
    arrays = {name: rng.normal(size=shape).astype(type) for name, (type, shape) in specs.items()}
    safetensors.numpy.save_file(arrays, fresh(folder / "written"), metadata={"format": "pt"})
    tensors = read_safetensors(folder / "written")
    assert tensors.keys() == arrays.keys()
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(f32_values(tensor).reshape(tensor.shape), arrays[name])


@pytest.mark.parametrize("name", READERS)
@quick
@given(st.integers(0, 8000) | st.integers(0, 150_000))
def test_a_file_cut_anywhere_is_called_truncated(folder, name, length):
    fresh(folder / "cut").write_bytes((folder / name).read_bytes()[:length])
    with pytest.raises(ModelError, match="truncated"):
        READERS[name](folder / "cut")


@pytest.mark.parametrize(
    ("length", "part"), [(10, "header"), (2000, "metadata"), (-1, "tensor data")]
)
def test_a_cut_gguf_says_where_it_ends(folder, tmp_path, length, part):
    (tmp_path / "cut.gguf").write_bytes((folder / "m.gguf").read_bytes()[:length])
    with pytest.raises(ModelError, match=f"ends in its {part}"):
        Model(tmp_path / "cut.gguf")


def damage(source, changes):
    data = bytearray(source.read_bytes())
    for offset, replacement in changes:
        data[offset : offset + len(replacement)] = replacement
    path = fresh(source.with_name("damaged"))
    path.write_bytes(data)
    return path


def changes(limit):
    return st.lists(st.tuples(st.integers(0, limit), st.binary(min_size=1, max_size=8)), max_size=3)


@quick
@given(changes(700) | changes(6000))
def test_a_damaged_gguf_raises_only_model_errors(folder, changes):
    with contextlib.suppress(ModelError):
        model = Model(damage(folder / "m.gguf", changes))
        model.graph.validate()
        model.tokenizer.encode("the rest")


@quick
@given(changes(1200))
def test_a_damaged_safetensors_header_raises_only_model_errors(folder, changes):
    with contextlib.suppress(ModelError):
        for tensor in read_safetensors(damage(folder / "model.safetensors", changes)).values():
            assert len(tensor.read()) == tensor.nbytes


ONE_KEY = b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 1) + b"k"


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0), "claims .* tensors"),
        (b"GGUF" + struct.pack("<IQQ", 3, 0, 2**60), "claims .* metadata keys"),
        (b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 2**60), "claims .* bytes in a string"),
        (ONE_KEY + struct.pack("<IIQ", 9, 8, 2**60), "claims .* items in an array"),
        (ONE_KEY + struct.pack("<IIQQ", 9, 8, 2, 2**64 - 1), "truncated or damaged"),
        (ONE_KEY + struct.pack("<I", 99), "unknown type 99"),
        (b"GGUF" + struct.pack("<I", 1), "version 1"),
        (b"<!doctype html>", "not a GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:", "Git LFS pointer"),
    ],
)
def test_nonsense_is_named(tmp_path, data, complaint):
    (tmp_path / "m.gguf").write_bytes(data + bytes(64))
    with pytest.raises(ModelError, match=complaint):
        Model(tmp_path / "m.gguf")


def test_an_unsupported_tensor_type_is_named(tmp_path):
    with pytest.raises(ModelError, match="unsupported type TQ1_0"):
        read_gguf(gguf_of_types(tmp_path / "m.gguf", ["TQ1_0"]))
    weights = tiny_checkpoint(tmp_path) / "model.safetensors"
    safetensors.numpy.save_file({"model.norm.weight": np.zeros(64, np.int8)}, weights)
    with pytest.raises(ModelError, match="unsupported type I8"):
        Model(tmp_path)
