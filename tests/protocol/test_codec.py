import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from lahar import LaharError, Sampling
from lahar.protocol import messages as m
from lahar.protocol.codec import VERSION, MalformedMessage, decode, encode
from support.graphs import mixed_graph

counts = st.integers(0, 2**63 - 1)
ids = st.lists(st.integers(0, 2**31 - 1)).map(tuple)
samplings = st.builds(
    Sampling, temperature=st.floats(0, 100), seed=st.integers(-(2**63), 2**64 - 1)
)
messages = st.one_of(
    st.builds(
        m.Generate,
        request=counts,
        program=counts,
        prompt=ids.map(lambda some: np.array(some, np.int32)),
        max_tokens=st.integers(1, 2**31 - 1),
        stop_tokens=ids,
        sampling=samplings,
    ),
    st.builds(m.Failed, request=st.none() | counts, reason=st.text()),
    st.builds(
        m.Tokens,
        items=st.tuples(
            st.tuples(
                counts,
                counts,
                st.sampled_from([None, "stop"]),
                counts,
                st.sampled_from([None, (-0.5, ((3, -0.25),))]),
            )
        ),
    ),
    st.builds(m.Ping),
)
LOAD = m.Load(
    request=7,
    graph=mixed_graph().to_document(),
    context=8,
    sequences=1,
    step_tokens=None,
    wants_timing=False,
)


def over_the_wire(message):
    return decode([bytes(frame) for frame in encode(message)])


def outcome(frames):
    try:
        return decode(frames)
    except MalformedMessage as error:
        return error


@given(messages | st.just(LOAD))
def test_messages_survive(message):
    received = over_the_wire(message)
    assert type(received) is type(message)
    np.testing.assert_equal(received.model_dump(), message.model_dump())


@given(arrays(st.sampled_from(["<f4", "<i4", "u1"]), array_shapes(min_dims=0, min_side=0)))
def test_arrays_survive_bit_for_bit_in_any_memory_order(array):
    received = over_the_wire(m.StepResult(request=0, outputs={"a": array.T})).outputs["a"]
    assert (received.dtype, received.shape) == (array.dtype, array.T.shape)
    assert received.tobytes() == array.T.tobytes()


def test_large_arrays_get_frames_of_their_own():
    sent = {
        name: np.full(size, size, np.float32)
        for name, size in [("a", 10**5), ("b", 3), ("c", 10**4)]
    }
    message = m.StepResult(request=0, outputs=sent)
    assert [len(frame) for frame in encode(message)[1:]] == [400_000, 40_000]
    np.testing.assert_equal(over_the_wire(message).outputs, sent)


def test_an_array_past_the_frame_limit_is_refused_by_the_sender():
    with pytest.raises(LaharError, match="the limit is 256 MiB"):
        encode(m.WeightData(epoch=0, stage=0, data=np.zeros(2**28 + 1, np.uint8)))


def test_the_envelope_is_plain_msgpack():
    assert msgpack.unpackb(encode(m.Cancel(request=3))[0]) == [VERSION, "Cancel", {"request": 3}]


def test_every_message_type_can_be_decoded():
    def leaves(kind):
        return {leaf for child in kind.__subclasses__() for leaf in leaves(child)} or {kind}

    assert leaves(m.Message) == set(m.MESSAGE_TYPES)


@given(st.lists(st.binary(max_size=40), max_size=3))
def test_garbage_is_malformed(frames):
    assert isinstance(outcome(frames), MalformedMessage)


values = st.recursive(
    st.none()
    | st.integers(-(2**63), 2**64 - 1)
    | st.floats()
    | st.text(max_size=3)
    | st.builds(msgpack.ExtType, st.integers(0, 2), st.binary(max_size=9)),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=6,
)


@given(st.sampled_from(m.MESSAGE_TYPES), st.data())
def test_any_fields_give_that_message_or_one_error(kind, data):
    fields = {name: data.draw(values) for name in kind.model_fields}
    assert type(outcome([msgpack.packb((VERSION, kind.__name__, fields))])) in (
        kind,
        MalformedMessage,
    )


@given(st.data())
def test_a_damaged_message_gives_a_message_or_one_error(data):
    frame = bytearray(encode(LOAD)[0])
    at = data.draw(st.integers(0, len(frame) - 1))
    assert isinstance(outcome([frame[:at]]), MalformedMessage)
    frame[at] = data.draw(st.integers(0, 255))
    assert isinstance(outcome([frame]), m.Load | MalformedMessage)


@pytest.mark.parametrize(
    "array",
    [("O", [1], b"12345678"), ("<f4", [2], b"1234"), ("<f4", [2**62], b""), ("<f4", [1], 5), "no"],
)
def test_an_array_must_match_its_bytes(array):
    fields = {"epoch": 0, "stage": 0, "data": msgpack.ExtType(1, msgpack.packb(array))}
    with pytest.raises(MalformedMessage):
        decode([msgpack.packb((VERSION, "WeightData", fields))])


@pytest.mark.parametrize(
    ("envelope", "reason"),
    [
        ((1, "GetStatus", {"request": 4}), f"version 1, .* {VERSION}; install the same Lahar"),
        ((VERSION, "Reboot", {"request": 4}), "unknown message type 'Reboot'"),
        ((VERSION, "Reset", {"request": 4}), "invalid Reset message: program: Field required"),
    ],
)
def test_an_error_names_its_cause_and_its_request(envelope, reason):
    with pytest.raises(MalformedMessage, match=reason) as caught:
        decode([msgpack.packb(envelope)])
    assert caught.value.request == 4
