"""The lookups, and the choice of depth."""

import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from lahar.protocol.narrowing import narrowed, widened
from lahar.scheduler.serving.speculation.acceptance import Acceptance
from lahar.scheduler.serving.speculation.lookup import NgramLookup, Prediction
from lahar.scheduler.serving.speculation.pace import Depth, Load, Pace

TEXT = random.Random(0).sample(range(50_000), 300)
ALONE = Load(streams=1, drafting=1, most_guesses=63)


def followed(lookup, prompt, answer):
    """How many of the answer's tokens it guessed."""
    tokens, right = [*prompt, *answer], 0
    for length in range(len(prompt), len(tokens)):
        right += list(lookup.guesses(1)) == [tokens[length]]
        lookup.follow(tokens, length + 1)
    return right


@pytest.mark.parametrize(
    ("answer", "most_missed"),
    [
        (TEXT, 0),
        ([*TEXT, 7, 8], 2),
        ([7 if at % 10 == 9 else token for at, token in enumerate(TEXT)], 30),
        (TEXT[:100] + TEXT[101:], 1),
        (TEXT[:100] + [7] * 20 + TEXT[100:], 21),
        (TEXT[:100] + TEXT[200:], 3),
        (TEXT[200:] + TEXT[:100], 6),
    ],
    ids=["same", "longer", "one in ten changed", "one dropped", "inserted", "cut", "moved"],
)
def test_a_prediction_finds_its_place_again(answer, most_missed):
    assert followed(Prediction(TEXT), [1], answer) >= len(answer) - most_missed


def test_a_copy_of_the_prompt_is_guessed_through_an_edit():
    assert followed(NgramLookup(TEXT), TEXT, [*TEXT[:100], 7, *TEXT[101:200]]) == 200 - 3 - 1


def test_a_loop_is_guessed_beyond_its_own_length():
    followed(lookup := NgramLookup([9]), [9], [1, 2, 3, 1, 2, 3])
    assert lookup.guesses(7) == [1, 2, 3, 1, 2, 3, 1]


@given(*[st.lists(st.sampled_from([0, 1, 256, 65536]), min_size=1, max_size=30)] * 2)
def test_any_text_gives_guesses_from_its_source_and_a_chance(source, answer):
    for lookup in (Prediction(source), NgramLookup(source)):
        followed(lookup, source, answer)
        assert set(lookup.guesses(9)) <= {*source, *answer}
        assert all(0 <= chance <= 1 for chance in lookup.acceptance)


@pytest.mark.parametrize(("answer", "share"), [([1, 2] * 40, 1), ([1, 3] * 40, 0.5), ([3] * 80, 0)])
def test_acceptance_follows_the_share_of_right_guesses(answer, share):
    followed(lookup := Prediction([1, 2] * 100), [1], answer)
    assert lookup.acceptance.first == pytest.approx(share, abs=0.05)


def measured(stages, fixed_ms, token_ms, overhead_ms):
    pace = Pace(stages)
    pace.measure_overhead(overhead_ms / 1000)
    for tokens in [1, 2, 4, 8, 16, 32, 64, 128, 256, 512] * 5:
        pace.measure(tokens, [(fixed_ms + token_ms * tokens) / 1000 / stages] * stages)
    return pace


def test_the_depth_follows_acceptance_cost_links_and_load():
    gpu, likely, so_so = measured(1, 2.3, 0.1, 0.4), Acceptance(0.9, 0.9), Acceptance(0.4, 0.4)
    assert Pace(1).depth(likely, ALONE) == Depth()
    assert gpu.depth(likely, ALONE).window >= 8 > gpu.depth(so_so, ALONE).window
    assert gpu.depth(Acceptance(0.05, 0.05), ALONE) == Depth()
    assert gpu.depth(so_so, ALONE._replace(streams=32, drafting=32)) == Depth()
    assert gpu.depth(likely, ALONE._replace(most_guesses=3)).guesses == 3
    assert measured(1, 0, 50, 0.4).depth(likely, ALONE) == Depth()
    assert measured(4, 0, 50, 0.4).depth(likely, ALONE).windows >= 3
    assert measured(3, 2.3, 0.1, 40).depth(likely, ALONE).guesses > 16


@given(arrays(np.float32, (3, 8), elements=st.floats(-(2.0**120), 2.0**120, width=32)))
def test_narrowed_rows_keep_eleven_bits_of_any_size(rows):
    halves, scales = narrowed(rows)
    error, largest = np.abs(widened(halves, scales) - rows), np.abs(rows).max(-1, keepdims=True)
    assert halves.nbytes == rows.nbytes // 2
    assert (error <= np.abs(rows) * 2**-11 + largest * 2**-38 + 2**-124).all()
