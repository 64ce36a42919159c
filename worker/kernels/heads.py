"""Biases, norms, RoPE and cache writes between a projection and attention, in one dispatch."""

from collections.abc import Iterator

from lahar.worker.kernels.dispatch import Dispatch, Operand, Target, ceil_div, kernel, long_y
from lahar.worker.kernels.groups import Heads, HeadStep


def lower_heads(heads: Heads, target: Target) -> Iterator[Dispatch]:
    """See shaders/heads.comp."""
    settings, chains = heads.settings, heads.chains
    sizes = {name: int(settings.get(name) or 0) for name in ("head_dim", "normed", "offset")}
    constants = {name.upper(): size for name, size in sizes.items() if size}
    cache = next((chain.result for chain in chains if HeadStep.CACHE in chain.steps), None)
    bindings: dict[str, Operand] = {"tokens": target.table("tokens", cache)}
    if frequencies := settings.get("frequencies"):
        bindings["frequencies"] = target.operand(str(frequencies))
        constants["TURNED"] = target.elements(str(frequencies))
        constants["HALVES"] = settings["style"] == "halves"
    threads, lanes = target.threads(128), target.lanes
    span, groups = sizes["head_dim"] // 2 if sizes["normed"] else lanes, 0
    for part, chain in enumerate(chains):
        width = target.buffers[chain.x].width
        roles = {"x": chain.x, "bias": chain.bias, "gain": chain.gain, "result": chain.result}
        bindings |= target.operands({f"{role}{part}": name for role, name in roles.items()})
        constants |= {f"WIDTH{part}": width, f"STEPS{part}": int(chain.steps)}
        groups += ceil_div(ceil_div(width // 2, span), threads // lanes)
    tokens = target.shape.tokens
    numbers = {name: float(settings.get(name) or 0) for name in ("eps", "scale")}
    yield Dispatch(
        kernel("heads", threads, **constants),
        bindings,
        long_y(groups, tokens),
        {"token_count": tokens, **numbers},
    )
