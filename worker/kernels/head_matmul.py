"""A matrix for each head, as latent attention has before and after its scores."""

from collections.abc import Iterator

from lahar.protocol.graph import Node
from lahar.worker.kernels.dispatch import (
    Dispatch,
    Target,
    ceil_div,
    floor_power_of_two,
    kernel,
    long_y,
)
from lahar.worker.kernels.matrices import type_constants

_TOKENS_AT_ONCE = 8
_THREADS_A_UNIT = 512


def lower_head_matmul(node: Node, target: Target) -> Iterator[Dispatch]:
    x, stack, result = (target.buffers[name] for name in node.inputs + node.outputs)
    heads, tokens, threads = int(stack.shape[0]), target.shape.tokens, target.threads(128)
    at_once = min(tokens, _TOKENS_AT_ONCE)
    loads = ceil_div(stack.width, 32 if stack.type.is_quantised else 8)
    bindings = target.operands({"x": x.name, "result": result.name}) | target.grid([stack.type])
    for part, first_row, rows in target.slices(stack.name):
        pairs = heads * ceil_div(rows, 2) * ceil_div(tokens, at_once)
        # Threads share a row only while there are too few rows to fill the device.
        wanted = _THREADS_A_UNIT * target.compute_units // pairs
        team = floor_power_of_two(min(wanted, 2 * loads - 1, target.lanes))
        yield Dispatch(
            kernel(
                "head_matmul",
                threads,
                COLUMNS=stack.width,
                **type_constants([stack.type]),
                HEADS=heads,
                ROWS=rows,
                X_HEAD=x.width // heads,
                RESULT_HEAD=result.width // heads,
                TEAM=team,
                TOKENS=at_once,
            ),
            bindings | {"matrix0": part},
            long_y(heads * ceil_div(ceil_div(rows, 2) * team, threads), ceil_div(tokens, at_once)),
            {"token_count": tokens, "first_row": first_row},
        )
