"""An encoder's attention, on the kernels of a decoder's, with a cache that lasts for one node."""

from collections.abc import Iterator
from dataclasses import replace

from lahar.protocol.errors import LaharError
from lahar.protocol.graph import Node
from lahar.protocol.steps import PAGE_TOKENS, pages_for
from lahar.worker.kernels.attention_constants import Attention, scale_bits
from lahar.worker.kernels.attention_lone import one_at_a_time
from lahar.worker.kernels.attention_runs import in_runs, teams, tilings
from lahar.worker.kernels.dispatch import Dispatch, Operand, Target, Temp, ceil_div
from lahar.worker.kernels.simple import per_element
from lahar.worker.kernels.tables import TILE_RUN_TOKENS, bucket
from lahar.worker.vulkan.info import MAX_GROUPS_PER_AXIS

_WORK_BYTES = 16


def lower_self_attention(node: Node, target: Target) -> Iterator[Dispatch]:
    queries, keys, values, lengths = map(target.operand, node.inputs)
    texts, length, heads, dim = target.sized(node.inputs[0])
    attention = Attention(dim, heads, heads, 0, 0, scale_bits(node, dim), dim, False, False, False)
    can_tile = tilings(target.device, attention) or teams(target.device, attention)
    together = TILE_RUN_TOKENS if can_tile else 1
    pieces, pages = texts * ceil_div(length, together), texts * pages_for(length)
    cache_bytes = pages * PAGE_TOKENS * heads * dim * 2
    if pieces > MAX_GROUPS_PER_AXIS or cache_bytes > target.device.max_binding_bytes:
        raise LaharError(f"{node} has too many texts for {target.device.name}; send fewer at once")
    paged: dict[str, Operand] = {
        "keys": Temp(cache_bytes),
        "values": Temp(cache_bytes),
        "pages": Temp(4 * pages),
        "work": Temp(_WORK_BYTES * pieces),
    }
    yield per_element(
        "paginate",
        target,
        paged | {"key_rows": keys, "value_rows": values, "lengths": lengths},
        {"count": texts * length * heads * dim // 8, "padded_length": length},
        {"OCTETS": heads * dim // 8, "TOGETHER": together},
    )
    bindings = paged | {"queries": queries, "result": target.operand(node.outputs[0])}
    shape = target.shape._replace(lone=pieces, tiled=pieces, depth=bucket(length))
    if can_tile:
        yield in_runs(attention, bindings, replace(target, shape=shape))
    else:
        yield from one_at_a_time(attention, bindings, replace(target, shape=shape))
