"""Stacks of experts times routed tokens. The routes never leave the device."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from lahar.protocol.graph import Node
from lahar.protocol.graph.signatures import params_of
from lahar.worker.kernels.dispatch import Dispatch, Operand, Target, Temp, kernel, long_x
from lahar.worker.kernels.fragments import Fragments, fitting_fragments
from lahar.worker.kernels.matmul import Matmul, matmul_variants
from lahar.worker.kernels.matvec import Matvec, Recipe, matvec_variants
from lahar.worker.kernels.products import Product, Routing
from lahar.worker.kernels.projection import Epilogue
from lahar.worker.kernels.simple import per_element

_SEAT_BYTES = 16
# Ranking takes time in the square of the experts, and each workgroup that picks repeats it.
_MOST_EXPERTS_TO_PICK_FROM = 256
_MOST_TOKENS_THAT_PICK = 2
# With this many routes to an expert, only a measurement tells whether seating them pays.
_BREAK_EVEN = 1

SPREAD_INT8 = (
    Recipe(512, 2, pairs=3, rounds_x=True),
    Recipe(256, 2, pairs=2, rounds_x=True),
    Recipe(256, 2, rounds_x=True),
    Recipe(128, 2, pairs=2),
)
GATHER_INT8 = (
    Recipe(512, 3, subgroups=2, rounds_x=True),
    Recipe(1024, 2, subgroups=4, rounds_x=True),
    Recipe(256, 6, rounds_x=True),
    Recipe(128, 6),
)
# By the most routes to an expert that they suit.
FRAGMENTS = {
    4: (
        Fragments(1, 1, pair_bands=2, splits=2, unroll=2, ahead=False),
        Fragments(2, 1, pair_bands=2, splits=2),
    ),
    16: (Fragments(2, 2, pair_bands=4), Fragments(1, 2, pair_bands=4)),
    2**31: (
        Fragments(2, 3, pair_bands=4, ahead=False),
        Fragments(3, 3, pair_bands=4, ahead=False),
        Fragments(2, 8, pair_bands=4),
    ),
}


@dataclass(frozen=True)
class Direct:
    """Each route reads its expert's weights for itself."""

    way: Matvec

    def dispatches(self, product: Product, target: Target) -> Iterator[Dispatch]:
        direct = _direct(product)
        if "PICKS" not in direct.options:
            yield from _pick(product, target)
        yield from self.way.dispatches(direct, target)


@dataclass(frozen=True)
class Seated:
    """The routes to an expert share the reading of its weights. See shaders/moe_seat.comp."""

    way: Matvec | Matmul | Fragments

    def dispatches(self, product: Product, target: Target) -> Iterator[Dispatch]:
        routing, seated = _routing(product), _seated(product, self.way.bench)
        yield from _pick(product, target)
        yield Dispatch(
            kernel(
                "moe_seat",
                target.threads(min(_routes(product), 1024)),
                **routing.constants,
                BENCH=self.way.bench,
                SHARE=seated.share,
                PER_TOKEN=product.per_token,
            ),
            product.token_table(target, product.per_token)
            | seated.seating
            | {"routes": routing.routes},
            (routing.experts, 1, 1),
            {"route_count": _routes(product), "seat_count": seated.tokens},
        )
        yield from self.way.dispatches(seated, target)
        if routing.gathers:
            width = product.rows[0]
            yield per_element(
                "moe_sum",
                target,
                product.ending | {"routes": routing.routes, "terms": seated.ending["result"]},
                product.push | {"count": product.tokens * width, "width": width},
                ROUTES=routing.count,
                RESIDUAL=product.epilogue is Epilogue.RESIDUAL,
            )


def expert_variants(product: Product, target: Target) -> list[Direct | Seated]:
    routing = _routing(product)
    each = _routes(product) / routing.experts
    ways: list[Direct | Seated] = []
    if each >= _BREAK_EVEN and product.tokens > _MOST_TOKENS_THAT_PICK:
        ways += map(Seated, _seated_ways(product, target, each))
    if not ways or each <= _BREAK_EVEN:
        recipes = GATHER_INT8 if routing.gathers else SPREAD_INT8
        ways[:0] = map(Direct, matvec_variants(_direct(product), target, 1, recipes))
    return list(dict.fromkeys(ways))


def _seated_ways(
    product: Product, target: Target, each: float
) -> Sequence[Matvec | Matmul | Fragments]:
    def fits(way: Matmul | Fragments) -> bool:
        return way.fits(_seated(product, way.bench), target)

    terms_bytes = _routes(product) * product.rows[0] * 4
    if terms_bytes > target.device.max_binding_bytes:
        return []
    suited = next(variants for most, variants in FRAGMENTS.items() if each <= most)
    one_expert = replace(product, tokens=round(each) or 1)
    tiles = (replace(way, splits=1) for way in matmul_variants(one_expert, target))
    return (
        [*filter(fits, fitting_fragments(one_expert, target, suited))]
        or [*filter(fits, tiles)]
        or [*matvec_variants(_seated(product, 1), target, 8 if each > 4 else 4 if each > 1 else 2)]
    )


def _routing(product: Product) -> Routing:
    assert product.routing
    return product.routing


def _routes(product: Product) -> int:
    return product.tokens * _routing(product).count


def _direct(product: Product) -> Product:
    routing = _routing(product)
    options, ending = product.options | routing.constants, {"routes": routing.routes}
    if routing.gathers:
        options |= {"GATHERS": True, "JOINED": routing.count}
        sized = replace(product, columns=product.columns * routing.count)
    else:
        options["SPREAD"], count = True, _routes(product)
        sized = replace(product, tokens=count, push=product.push | {"token_count": count})
    can_pick = routing.experts <= _MOST_EXPERTS_TO_PICK_FROM
    if routing.logits and can_pick and product.tokens <= _MOST_TOKENS_THAT_PICK:
        options |= {"PICKS": True, "OVER_ALL": routing.over_all}
        ending = {"logits": routing.logits, "picked": routing.routes}
    return replace(sized, options=options, ending=product.ending | ending)


def _seated(product: Product, bench: int) -> Product:
    """There are seats enough for every expert to leave its last bench all but empty."""
    routing, routes = _routing(product), _routes(product)
    seats = (routes + min(routes, routing.experts) * (bench - 1)) // bench * bench
    seated = replace(
        product,
        tokens=seats,
        options=product.options | {"SEATED": True},
        seating={"seats": Temp(seats * _SEAT_BYTES), "places": Temp(routes * 4)},
        push=product.push | {"token_count": seats},
    )
    if not routing.gathers:
        return replace(seated, share=routing.count)
    return replace(
        seated,
        x_rows=routes,
        epilogue=Epilogue.PLAIN,
        ending={"result": Temp(routes * product.rows[0] * 4)},
        push=seated.push | {"first_row": 0, "result_width": product.rows[0]},
    )


def _pick(product: Product, target: Target) -> Iterator[Dispatch]:
    routing = _routing(product)
    if routing.logits:
        constants = routing.constants | {"OVER_ALL": routing.over_all}
        yield _topk(routing.logits, routing.routes, product.tokens, target, constants)


def _topk(
    logits: Operand, routes: Operand, rows: int, target: Target, constants: dict[str, int]
) -> Dispatch:
    threads = target.threads(constants["EXPERTS"] * (4 if rows < target.compute_units else 1))
    return Dispatch(
        kernel("softmax_topk", threads, **constants),
        {"logits": logits, "picked": routes},
        long_x(rows),
        {"token_count": rows},
    )


def lower_topk(node: Node, target: Target) -> Iterator[Dispatch]:
    logits, params = target.buffers[node.inputs[0]], params_of(node)
    constants = {
        "ROUTES": int(params["count"]),
        "EXPERTS": logits.width,
        "OVER_ALL": params["over"] == "all",
    }
    operands = target.operand(logits.name), target.operand(node.outputs[0])
    yield _topk(*operands, target.rows(logits.name), target, constants)
