"""Gives each temporary an offset, reusing memory once its last reader has run."""

from bisect import insort
from collections import defaultdict
from collections.abc import Collection, Sequence

from lahar.worker.kernels.dispatch import Temp
from lahar.worker.vulkan.memory import round_up


def lay_out(
    uses: Sequence[Collection[Temp]],
    inputs: Sequence[Temp],
    outputs: Collection[Temp],
    alignment: int,
) -> dict[Temp, int]:
    """`uses` lists what each dispatch touches. `inputs` come first and together, for one upload."""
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
