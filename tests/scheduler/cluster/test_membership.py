import pytest
from hypothesis import given
from hypothesis import strategies as st

from lahar import LaharError
from lahar.protocol.messages import Heartbeat
from lahar.scheduler.cluster.membership import MAX_WORKERS, Membership
from support.workers import offer


def membership(*names):
    members = Membership(timeout_s=3)
    for name in names:
        members.join(name.encode(), offer(name))
    return members


@given(st.permutations(["w1", "w2", "w10", "w11"]))
def test_the_order_does_not_depend_on_who_came_first(names):
    assert [member.name for member in membership(*names)] == ["w1", "w2", "w10", "w11"]


@pytest.mark.parametrize(("peer", "name"), [(b"other", "a"), (b"a", "other")])
def test_a_name_or_a_connection_joins_once(peer, name):
    members = membership("a")
    with pytest.raises(LaharError, match="has joined already"):
        members.join(peer, offer(name))
    assert len(members) == 1


def test_a_name_is_free_once_its_worker_has_left():
    members = membership("a")
    members.leave(members.at(b"a"))
    members.join(b"new", offer("a"))
    assert (members.named("a").peer, members.at(b"a")) == (b"new", None)


@given(st.lists(st.sampled_from("ab."), max_size=30).map("".join))
def test_a_worker_is_silent_after_four_ticks_without_its_own_beat(events):
    members = membership("a", "b")
    for event in events:
        if event == ".":
            members.tick(1)
        else:
            members.beat(Heartbeat(name=event, incarnation=f"{event} 1"))
    silent = [name for name in "ab" if events.rpartition(name)[2].count(".") > 3]
    assert [member.name for member in members.tick(0)] == silent


def test_a_namesakes_beat_keeps_nobody_alive():
    members = membership("a")
    members.tick(3)
    members.beat(Heartbeat(name="a", incarnation="a 2"))
    assert [member.name for member in members.tick(1)] == ["a"]


def test_there_is_a_limit():
    members = membership(*map(str, range(MAX_WORKERS)))
    with pytest.raises(LaharError, match="at most 256"):
        members.join(b"more", offer("more"))
