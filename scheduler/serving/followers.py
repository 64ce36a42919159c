"""Clients that follow the timing events. A slow one misses events, and delays nobody."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from lahar.protocol import messages as m
from lahar.protocol.errors import LaharError
from lahar.protocol.timing import StepTimed, TimingEvent

MAX_FOLLOWERS = 64

_MAX_CREDIT = 4096
# Steps mean nothing without their placements and recordings, so those may overdraw.
_OVERDRAFT = 1024


@dataclass
class _Follower:
    credit: int = 0
    dropped: int = 0


class Followers:
    def __init__(self, send: Callable[[bytes, m.Message], None]) -> None:
        self._send = send
        self._followers: dict[tuple[bytes, int], _Follower] = {}

    def follow(self, client: bytes, follow: m.Follow, so_far: Iterable[TimingEvent]) -> None:
        """A new follower first gets `so_far`: what it needs to read the steps that come."""
        key = client, follow.request
        if is_new := key not in self._followers:
            if len(self._followers) >= MAX_FOLLOWERS:
                raise LaharError(f"a scheduler takes at most {MAX_FOLLOWERS} followers")
            self._followers[key] = _Follower()
        follower = self._followers[key]
        follower.credit = min(follower.credit + follow.credit, _MAX_CREDIT)
        for event in so_far if is_new else ():
            self._offer(*key, follower, event)

    def cancel(self, client: bytes, request: int) -> None:
        self._followers.pop((client, request), None)

    def forget(self, client: bytes) -> None:
        self._followers = {key: each for key, each in self._followers.items() if key[0] != client}

    def emit(self, event: TimingEvent) -> None:
        for key, follower in self._followers.items():
            self._offer(*key, follower, event)

    def _offer(self, client: bytes, request: int, follower: _Follower, event: TimingEvent) -> None:
        if follower.credit <= (0 if isinstance(event, StepTimed) else -_OVERDRAFT):
            follower.dropped += 1
            return
        follower.credit -= 1
        self._send(client, m.Followed(request=request, event=event, dropped=follower.dropped))
