"""Who holds which part of a graph's state. There is a manager for each state group."""

from lahar.protocol.steps import Limits
from lahar.scheduler.serving.state.manager import StateManager
from lahar.scheduler.serving.state.paged import PagedState
from lahar.scheduler.serving.state.recurrent import RecurrentState
from lahar.scheduler.serving.state.windowed import WindowedState


def managers_for(limits: Limits) -> list[StateManager]:
    paged = [PagedState(limits.kv_pages)] if limits.kv_pages else []
    windowed = [WindowedState(*group) for group in limits.window_pages.items()]
    recurrent = [RecurrentState(limits.recurrent_slots)] if limits.recurrent_slots else []
    return [*paged, *windowed, *recurrent]
