"""Formulas of named dimensions, against the same arithmetic on integers."""

import operator

import pytest
from hypothesis import assume, example, given, reject, settings
from hypothesis import strategies as st

from lahar import GraphError
from lahar.protocol.graph.sizes import Formula, names_in, value_of

# On integers, and on formulas.
OPERATORS = {
    "+": (operator.add, operator.add),
    "-": (operator.sub, operator.sub),
    "*": (operator.mul, operator.mul),
    "//": (operator.floordiv, operator.floordiv),
    "%": (operator.mod, lambda a, b: a - a // b * b),
    "min": (min, Formula.at_most),
    "max": (max, lambda a, b: a + b - a.at_most(b)),
}
NAMES = ["n", "m", "min"]
trees = st.recursive(
    st.sampled_from(NAMES) | st.integers(-6, 6),
    lambda parts: st.tuples(st.sampled_from(list(OPERATORS)), parts, parts),
    max_leaves=6,
)


def number(tree, sizes):
    if not isinstance(tree, tuple):
        return sizes.get(tree, tree)
    return OPERATORS[tree[0]][0](*(number(part, sizes) for part in tree[1:]))


def formula(tree):
    if not isinstance(tree, tuple):
        return Formula.of(tree)
    return OPERATORS[tree[0]][1](*map(formula, tree[1:]))


@settings(derandomize=True, deadline=None, max_examples=1000)
@given(trees, st.fixed_dictionaries(dict.fromkeys(NAMES, st.integers(1, 12))))
@example(("%", -1, "n"), {"n": 5, "m": 1, "min": 1})
def test_a_formula_and_its_text_agree_with_integers(tree, sizes):
    try:
        expected = number(tree, sizes)
    except ZeroDivisionError:
        reject()
    try:
        found = formula(tree)
    except GraphError as error:
        assume("too long a formula" not in str(error))
        raise
    assert found.at(sizes) == expected
    assert value_of(found.size, {name: sizes[name] for name in names_in(found.size)}) == expected
    assert Formula.of(found.size) == found
    assert not (found.is_negative and expected > 0)


@pytest.mark.parametrize("size", [-1, "-n", "-n-1", "-(n//2)", "-min(n,4)"])
def test_minus_a_length_is_negative(size):
    assert Formula.of(size).is_negative
    assert not (Formula.of(size) * -1).is_negative
