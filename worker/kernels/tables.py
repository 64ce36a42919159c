"""The tables that tell recorded kernels about a step, and the step shapes that size them.

Push constants freeze when they are recorded, so everything that varies travels in these. The
layouts are the shaders' structs Token, Row, Query and Run, and those of recurrent.glsl.
"""

import struct
from collections.abc import Collection, Sequence
from typing import NamedTuple

from lahar.protocol.graph import Extents
from lahar.protocol.steps import PAGE_TOKENS, Limits, Run, feed_index
from lahar.worker.host.sampling import MIN_TEMPERATURE
from lahar.worker.kernels.steering import has_masks, steering_table, steering_words
from lahar.worker.steps import StageStep, sampled_rows

TILE_RUN_TOKENS = 64

_MIN_TILED_TOKENS = 16
_MIN_DEPTH = 256
_MIN_STEERING_WORDS, _WIDEST_STEERING_WORDS = 4096, 65536
_STORED, _REHEARSED = 1, 2
"""What a token's `live` may be, besides 0."""
_RECORD = struct.Struct("<4I")
_ROW = struct.Struct("<4I3fI")
_NO_SLOT = _NO_FEED = 0xFFFFFFFF
_PADDING_ROW = _ROW.pack(0, _NO_FEED, 0, 0, 0, 1, 0, 0)


class Table(NamedTuple):
    name: str
    window: int | None = None
    """Caches with different windows have different pages."""


class StepShape(NamedTuple):
    """Steps of one shape replay one recording. Counts are rounded up to powers of two."""

    tokens: int
    sampled: int
    depth: int
    lone: int
    """Tokens that attention takes one at a time."""
    tiled: int
    """Runs of up to TILE_RUN_TOKENS that it takes together."""
    sequences: int
    steering: int = 0
    """Words in the table of changes to logits."""
    has_masks: bool = False
    sizes: tuple[tuple[str, int], ...] = ()
    """Of the named dimensions, which are never rounded."""

    @property
    def extents(self) -> Extents:
        return {
            "tokens": self.tokens,
            "sampled": self.sampled,
            "slots": self.depth,
            **dict(self.sizes),
        }

    def covers(self, other: "StepShape") -> bool:
        """Whether its recording can run a step of the other shape."""
        counts = zip(self[:-1], other[:-1], strict=True)
        return self.sizes == other.sizes and all(ours >= theirs for ours, theirs in counts)

    def table_bytes(self) -> dict[str, int]:
        return {
            "tokens": self.tokens * _RECORD.size,
            "rows": self.sampled * _ROW.size,
            "lone": self.lone * _RECORD.size,
            "tiled": self.tiled * _RECORD.size,
            "pages": self.sequences * self.depth // PAGE_TOKENS * 4,
            "steering": self.steering * 4,
            "runs": self.sequences * _RECORD.size,
            "turns": self.tokens * _RECORD.size,
        }


def bucket(count: int) -> int:
    return 1 << (count - 1).bit_length() if count else 0


def coarse_bucket(count: int, least: int) -> int:
    """`least`, times a power of four."""
    size = least
    while size < count:
        size *= 4
    return size if count else 0


def shape_of(runs: Sequence[Run], limits: Limits, can_tile: bool) -> StepShape:
    tokens = min(bucket(total := sum(run.count for run in runs)), limits.most_tokens)
    sampled = sum(run.sampled for run in runs)
    long = [run.count for run in runs if can_tile and run.count >= _MIN_TILED_TOKENS]
    lone, tiled = total - sum(long), sum(-(-count // TILE_RUN_TOKENS) for count in long)
    if len(runs) > 1 and long:
        # Prompts mixed with decodes come in endless shapes, and the prompts dwarf any padding.
        sampled, lone = coarse_bucket(sampled, 4), coarse_bucket(lone, 4)
        tiled = max(tiled, 2 * tokens // TILE_RUN_TOKENS)
    sampled = min(bucket(sampled), limits.step_rows)
    steering = coarse_bucket(steering_words(runs, sampled), _MIN_STEERING_WORDS)
    if not limits.kv_pages:
        return StepShape(tokens, sampled, 0, 0, 0, 0, steering, has_masks(runs))
    return StepShape(
        tokens,
        sampled,
        depth=max(_MIN_DEPTH, bucket(max(run.position + run.count for run in runs))),
        lone=min(tokens, bucket(lone)),
        tiled=bucket(tiled),
        sequences=min(tokens, limits.step_rows),
        steering=steering,
        has_masks=has_masks(runs),
    )


def widest(shape: StepShape, limits: Limits) -> StepShape:
    """Covers as much as a shape of so many tokens can, but long runs only if `shape` has some."""
    return shape._replace(
        sampled=min(shape.tokens, limits.step_rows),
        depth=max(_MIN_DEPTH, bucket(limits.context)),
        lone=shape.tokens,
        tiled=shape.tiled and bucket(shape.tokens // _MIN_TILED_TOKENS),
        steering=_WIDEST_STEERING_WORDS,
        has_masks=True,
    )


def exact_shape_of(runs: Sequence[Run], limits: Limits, can_tile: bool) -> StepShape:
    """Without padding, which general ops would take for data."""
    return shape_of(runs, limits, can_tile)._replace(
        tokens=sum(run.count for run in runs),
        sampled=sum(run.sampled for run in runs),
        sizes=tuple((runs[0].sizes or {}).items()),
    )


def fill_tables(
    wanted: Collection[Table], step: StageStep, shape: StepShape, limits: Limits
) -> dict[Table, bytes]:
    """The wanted tables, each padded to its size."""
    runs, live = step.runs, _REHEARSED if step.is_rehearsal else _STORED
    by_window = {
        window: _token_tables([run.in_window(window) for run in runs], shape, live)
        for window in {table.window for table in wanted}
    }

    def content(name: str, window: int | None) -> bytes:
        match name:
            case "rows":
                return _rows(step, shape, limits)
            case "steering":
                return steering_table(runs, shape.sampled)
            case "runs":
                return _runs(runs)
            case "turns":
                return _turns(runs)
        return bytes(by_window[window][name])

    sizes = shape.table_bytes()
    return {table: content(*table).ljust(sizes[table.name], b"\0") for table in wanted}


def _token_tables(runs: Sequence[Run], shape: StepShape, live: int) -> dict[str, bytes | bytearray]:
    tokens, lone, tiled = bytearray(), bytearray(), bytearray()
    pages: list[int] = []
    for run in runs:
        first, table = len(tokens) // _RECORD.size, len(pages)
        pages += run.pages
        for position in range(run.position, run.position + run.count):
            page, offset = divmod(position, PAGE_TOKENS)
            slot = run.pages[page] * PAGE_TOKENS + offset if run.pages else 0
            tokens += _RECORD.pack(position, slot, table, live)
        if shape.tiled and run.count >= _MIN_TILED_TOKENS:
            # Later tokens see more keys, so they start first.
            for i in reversed(range(0, run.count, TILE_RUN_TOKENS)):
                count = min(TILE_RUN_TOKENS, run.count - i)
                tiled += _RECORD.pack(first + i, count, run.position + i, table)
        elif shape.lone:
            for i in range(run.count):
                lone += _RECORD.pack(first + i, run.position + i + 1, table, 0)
    packed_pages = struct.pack(f"<{len(pages)}I", *pages)
    return {"tokens": tokens, "lone": lone, "tiled": tiled, "pages": packed_pages}


def _runs(runs: Sequence[Run]) -> bytes:
    records, first = bytearray(), 0
    for run in runs:
        records += _RECORD.pack(first, run.count, _source(run), run.position)
        first += run.count
    return bytes(records)


def _turns(runs: Sequence[Run]) -> bytes:
    records = bytearray()
    for run in runs:
        saves, source = dict(run.saves), _source(run)
        for index in range(run.count):
            save = saves.get(run.position + index + 1, _NO_SLOT)
            records += _RECORD.pack(save, index, run.count, source)
    return bytes(records)


def _source(run: Run) -> int:
    return _NO_SLOT if run.source is None else run.source


def _rows(step: StageStep, shape: StepShape, limits: Limits) -> bytes:
    records = []
    for index, row in enumerate(sampled_rows(step.runs)):
        how = row.sampling
        is_random = how.temperature >= MIN_TEMPERATURE
        keys = row.noise_keys() if is_random else (0, 0)
        filters = (how.temperature if is_random else 0, how.top_p, how.min_p, how.top_k)
        feed = step.feeds[index] if step.feeds else feed_index(step.number, index, limits)
        records.append(
            _ROW.pack(row.token, _NO_FEED if step.is_rehearsal else feed, *keys, *filters)
        )
    return b"".join(records) + _PADDING_ROW * (shape.sampled - len(records))
