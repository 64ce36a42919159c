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

# Threads, and the rows and tokens that each takes.
FEW_TOKENS = ((128, 2, 8),)
MANY_TOKENS = ((128, 2, 8), (128, 2, 16), (64, 4, 8))
_MANY_TOKENS = 64
_THREADS_A_UNIT = 512


def lower_head_matmul(node: Node, target: Target) -> Iterator[Dispatch]:
    x, stack, result = (target.buffers[name] for name in node.inputs + node.outputs)
    heads, tokens = int(stack.shape[0]), target.shape.tokens
    problem = f"head_matmul {stack.type} {stack.shape} tokens={tokens}"
    ways = MANY_TOKENS if tokens >= _MANY_TOKENS else FEW_TOKENS
    threads, each, at_once = target.choose(problem, ways)
    threads, at_once = target.threads(threads), min(tokens, at_once)
    loads = ceil_div(stack.width, 32 if stack.type.is_quantised else 8)
    bindings = target.operands({"x": x.name, "result": result.name}) | target.grid([stack.type])
    for part, first_row, rows in target.slices(stack.name):
        teams = heads * ceil_div(rows, each) * ceil_div(tokens, at_once)
        # Threads share a row only while there are too few rows to fill the device.
        wanted = _THREADS_A_UNIT * target.compute_units // teams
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
                EACH=each,
            ),
            bindings | {"matrix0": part},
            long_y(
                heads * ceil_div(ceil_div(rows, each) * team, threads), ceil_div(tokens, at_once)
            ),
            {"token_count": tokens, "first_row": first_row},
            problem=problem,
        )
