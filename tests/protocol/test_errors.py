import pytest

from lahar import LaharError
from lahar.protocol.errors import sole_error

FIRST, SECOND, BUG, INTERRUPT = LaharError("1"), LaharError("2"), KeyError(), KeyboardInterrupt()


@pytest.mark.parametrize(
    ("members", "raised"),
    [
        ([ExceptionGroup("", [BUG])], BUG),
        ([FIRST, ExceptionGroup("", [SECOND])], FIRST),
        ([FIRST, BUG], BUG),
        ([FIRST, INTERRUPT], INTERRUPT),
    ],
)
def test_the_error_that_matters_leaves_its_group(members, raised):
    with pytest.raises(type(raised)) as caught, sole_error():
        raise BaseExceptionGroup("", members)
    assert caught.value is raised
    assert raised.__context__ is None


def test_two_bugs_are_both_kept():
    with pytest.RaisesGroup(KeyError, ValueError), sole_error():
        raise ExceptionGroup("", [KeyError(), ValueError()])
