"""Gives each temporary an offset, reusing memory once its last reader has run."""

from bisect import insort
from collections import defaultdict
from collections.abc import Collection, Sequence

from lahar.worker.kernels.dispatch import Dispatch, Operand, Temp
from lahar.worker.vulkan.memory import round_up

_MOST_IN_A_WAVE = 12


def waves_of(dispatches: Sequence[Dispatch]) -> list[list[Temp]]:
    """The temporaries between barriers. Reusing memory within a wave would take another barrier."""
    waves: list[dict[Temp, None]] = []
    written: set[Operand] = set()
    for dispatch in dispatches:
        operands = dispatch.bindings.values()
        if not waves or len(waves[-1]) > _MOST_IN_A_WAVE or not written.isdisjoint(operands):
            waves.append({})
            written.clear()
        waves[-1] |= dict.fromkeys(each for each in operands if isinstance(each, Temp))
        writes = dispatch.kernel.shader.writes if dispatch.kernel else ["result"]
        written.update(each for name, each in dispatch.bindings.items() if name in writes)
    return [list(wave) for wave in waves]


def lay_out(
    uses: Sequence[Collection[Temp]],
    inputs: Sequence[Temp],
    outputs: Collection[Temp],
    alignment: int,
) -> dict[Temp, int]:
    """`uses` lists what each wave touches. `inputs` come first and together, for one upload."""
    last_use = {temp: index for index, temps in enumerate(uses) for temp in temps}
    ending: dict[int, list[Temp]] = defaultdict(list)
    for temp in last_use.keys() - set(outputs):
        ending[last_use[temp]].append(temp)
    offsets: dict[Temp, int] = {}
    live: list[tuple[int, int]] = []

    def place(temp: Temp) -> None:
        offset = 0
        for start, size in live:
            if offset + temp.size <= start:
                break
            offset = round_up(start + size, alignment)
        offsets[temp] = offset
        insort(live, (offset, temp.size))

    for temp in inputs:
        place(temp)
    for index, temps in enumerate(uses):
        for temp in temps:
            if temp not in offsets:
                place(temp)
        for temp in ending[index]:
            live.remove((offsets[temp], temp.size))
    return offsets
