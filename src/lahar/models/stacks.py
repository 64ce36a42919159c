"""A layer's experts as one weight for each of gate, up and down, however a file lays them out."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

from lahar.models.checkpoint import Stack, Tensor, Tensors
from lahar.protocol.errors import ModelError

_ONE_EXPERT = re.compile(r"(?P<stem>blk\.\d+\.ffn_(gate|up|down))\.(?P<expert>\d{1,9})\.weight")
_FUSED = re.compile(r"blk\.\d+\.ffn_gate_up_exps\.weight")
_MAX_FUSED_EXPERTS = 2**17
"""Of all layers together."""


def stack_experts(tensors: Tensors) -> Tensors:
    plain = {name: tensor for name, tensor in tensors.items() if isinstance(tensor, Tensor)}
    fused = {name: t for name, t in plain.items() if _FUSED.fullmatch(name) and _is_fused(t)}
    if (count := sum(tensor.shape[0] for tensor in fused.values())) > _MAX_FUSED_EXPERTS:
        raise next(iter(fused.values())).file.damaged(
            f"it claims {count:,} experts, and the limit is {_MAX_FUSED_EXPERTS:,}"
        )
    found: Tensors = {name: each for name, each in tensors.items() if name not in plain}
    groups: defaultdict[str, dict[int, Tensor]] = defaultdict(dict)
    for name, tensor in plain.items():
        if one := _ONE_EXPERT.fullmatch(name):
            groups[f"{one['stem']}_exps.weight"][int(one["expert"])] = tensor
        elif name in fused:
            for half, part in enumerate(["gate", "up"]):
                groups[name.replace("gate_up", part)] = dict(_halves(tensor, half))
        else:
            found[name] = tensor
    return found | {name: _stack(name, experts) for name, experts in groups.items()}


def _is_fused(tensor: Tensor) -> bool:
    match tensor.shape:
        case (experts, rows, _):
            return 0 < experts <= 2**12 and rows % 2 == 0
    return False


def _halves(fused: Tensor, half: int) -> Iterator[tuple[int, Tensor]]:
    """Each expert has its gate's rows, then those of up."""
    experts, rows, columns = fused.shape
    first = replace(fused, shape=(rows // 2, columns))
    for expert in range(experts):
        yield expert, replace(first, offset=fused.offset + (2 * expert + half) * first.nbytes)


def _stack(name: str, experts: Mapping[int, Tensor]) -> Stack:
    some = next(iter(experts.values()))
    if missing := set(range(len(experts))) - experts.keys():
        raise ModelError(f"{some.file.path} lacks expert {min(missing)} of {name}")
    for tensor in experts.values():
        if (tensor.type, tensor.shape) != (some.type, some.shape):
            raise tensor.file.damaged(f"{tensor.name} and {some.name} differ in type or shape")
    return Stack(name, tuple(experts[index] for index in range(len(experts))))
