"""The tables of steer.comp."""

import struct
from collections.abc import Sequence

import numpy as np

from lahar.protocol.steps import Run, Steering
from lahar.protocol.values import Array
from lahar.worker.steps import sampled_rows

_RECORD = struct.Struct("<6IiI3f")
_NOT_FORCED = -1
_PLAIN = _RECORD.pack(*[0] * 6, _NOT_FORCED, False, 1, 0, 0)


def steering_words(runs: Sequence[Run], rows: int) -> int:
    """0 if nothing is steered."""
    lists = [2 * len(s.ids) + s.repeated.size + s.generated.size for r in runs if (s := r.steering)]
    return rows * _RECORD.size // 4 + sum(lists) if lists else 0


def has_masks(runs: Sequence[Run]) -> bool:
    return any(run.steering and _is_masked(run.steering) for run in runs)


def steering_table(runs: Sequence[Run], rows: int) -> bytes:
    """A record for each row, and then each run's lists, which its rows share."""
    records: list[bytes] = []
    lists = bytearray()
    for run in runs:
        if not (steering := run.steering):
            records += [_PLAIN] * run.sampled
            continue
        biases_at = (rows * _RECORD.size + len(lists)) // 4
        repeated_at = biases_at + 2 * len(steering.ids)
        generated_at = repeated_at + len(steering.repeated)
        if len(steering.ids):
            lists += np.column_stack([steering.ids, steering.changes.view(np.int32)]).tobytes()
        lists += steering.repeated.tobytes() + steering.generated.tobytes()
        for row in sampled_rows([run]):
            how, repeated, forced = row.sampling, row.repeated(steering), row.forced(steering)
            record = _RECORD.pack(
                *(biases_at, len(steering.ids)),
                *(repeated_at + repeated.start, repeated.stop - repeated.start),
                *(generated_at, row.generated(steering).stop),
                _NOT_FORCED if forced is None else forced,
                _is_masked(steering),
                *(how.repetition_penalty, how.presence_penalty, how.frequency_penalty),
            )
            records.append(record)
    return b"".join(records) + _PLAIN * (rows - len(records)) + lists


def write_masks(runs: Sequence[Run], masks: Array) -> None:
    """Into a row of words for each sampled row. One that never got its mask may draw anything."""
    for words, row in zip(masks, sampled_rows(runs), strict=False):
        if row.steering and _is_masked(row.steering):
            words[:] = -1 if row.steering.allowed is None else row.steering.allowed[: len(words)]


def _is_masked(steering: Steering) -> bool:
    return steering.awaits_mask or steering.allowed is not None
