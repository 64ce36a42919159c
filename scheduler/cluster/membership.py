"""The registered workers. It touches no socket and no clock."""

from collections.abc import Iterator
from dataclasses import dataclass

from lahar.protocol.errors import LaharError
from lahar.protocol.messages import Heartbeat, Register

MAX_WORKERS = 256


@dataclass(eq=False)
class Member:
    peer: bytes
    registration: Register
    silent_s: float = 0.0
    beats: int = 0

    @property
    def name(self) -> str:
        return self.registration.name


class Membership:
    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._members: dict[str, Member] = {}

    def __len__(self) -> int:
        return len(self._members)

    def __iter__(self) -> Iterator[Member]:
        """By name, with `w2` before `w10`, so that placement does not depend on who came first."""
        return iter(sorted(self._members.values(), key=lambda m: (len(m.name), m.name)))

    def __contains__(self, member: Member) -> bool:
        """A worker that left and joined again is another member."""
        return self._members.get(member.name) is member

    def __getitem__(self, name: str) -> Member:
        return self._members[name]

    def named(self, name: str) -> Member | None:
        return self._members.get(name)

    def at(self, peer: bytes) -> Member | None:
        return next((member for member in self._members.values() if member.peer == peer), None)

    def join(self, peer: bytes, registration: Register) -> None:
        if registration.name in self._members or self.at(peer):
            raise LaharError(
                f"a worker named {registration.name!r} has joined already; set another name"
            )
        if len(self._members) >= MAX_WORKERS:
            raise LaharError(f"a scheduler takes at most {MAX_WORKERS} workers")
        self._members[registration.name] = Member(peer, registration)

    def leave(self, member: Member) -> None:
        del self._members[member.name]

    def beat(self, heartbeat: Heartbeat) -> None:
        member = self._members.get(heartbeat.name)
        if member and member.registration.incarnation == heartbeat.incarnation:
            member.beats += 1
            member.silent_s = 0.0

    def tick(self, seconds: float) -> list[Member]:
        """Returns those that have been silent too long.

        Time is counted in ticks, so a scheduler that was itself suspended blames nobody.
        """
        for member in self._members.values():
            member.silent_s += seconds
        return [member for member in self if member.silent_s > self._timeout_s]
