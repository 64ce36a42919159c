"""A GPU feeds each pass of a drafter from the one before, without the host."""

from lahar import Model
from lahar.protocol.steps import PAGE_TOKENS
from support.mtp import random_mtp, steps_at_depth
from support.reference import random_prompt


def test_guesses_are_those_of_a_lone_sequence_on_numpy(float_gpu, tmp_path):
    """The other sequence stops guessing sooner, so this one's row moves. It also crosses a page."""
    random_mtp(tmp_path)
    asked = Model(tmp_path, drafts=True), random_prompt(PAGE_TOKENS - 5), 8, 3

    def drafts(*how):
        return {len(tokens): guesses for tokens, guesses in steps_at_depth(*asked, *how) if guesses}

    found = drafts(float_gpu, [1])
    assert found == drafts()
    assert {*map(len, found.values())} == {1, 2, 3}
