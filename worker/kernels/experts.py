"""Stacks of experts times routed tokens. The routes never leave the device."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from lahar.protocol.graph import Node
from lahar.protocol.graph.signatures import params_of
from lahar.worker.kernels.dispatch import Dispatch, Operand, Target, Temp, kernel, long_x
from lahar.worker.kernels.fragments import Fragments, fitting_fragments
from lahar.worker.kernels.groups import Epilogue, Router
from lahar.worker.kernels.matmul import Matmul, matmul_variants
from lahar.worker.kernels.matvec import Matvec, Recipe, matvec_variants
from lahar.worker.kernels.plain_matmul import PlainMatmul, plain_variants
from lahar.worker.kernels.products import Product, Routing
from lahar.worker.kernels.simple import per_element

_SortedWay: TypeAlias = Matvec | Matmul | PlainMatmul | Fragments

_SORTED_ROUTE_BYTES = 16
# Each workgroup that picks ranks the experts for itself.
_MOST_EXPERTS_TO_PICK_FROM = 512
_MOST_TOKENS_THAT_PICK = 2
# With this many routes to an expert, only a measurement tells whether sorting them pays.
_BREAK_EVEN = 1
_FEWEST_FOR_PLAIN_TILES = 8

SPREAD_INT8 = (
    Recipe(512, 2, pairs=3, rounds_x=True),
    Recipe(256, 2, pairs=2, rounds_x=True),
    Recipe(256, 2, rounds_x=True),
    Recipe(128, 2, pairs=2),
)
GATHER_INT8 = (
    Recipe(512, 3, subgroups=2, rounds_x=True),
    Recipe(1024, 2, subgroups=4, rounds_x=True),
    Recipe(512, 3, waves=1, subgroups=4, rounds_x=True),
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
        Fragments(2, 8, pair_bands=4, staged=2),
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
class Sorted:
    """The routes to an expert share the reading of its weights. See shaders/moe_sort.comp."""

    way: _SortedWay

    def dispatches(self, product: Product, target: Target) -> Iterator[Dispatch]:
        routing, by_expert = _routing(product), _sorted(product, self.way.tile_tokens)
        yield from _pick(product, target)
        yield Dispatch(
            kernel(
                "moe_sort",
                target.threads(min(_routes(product), 1024)),
                **routing.constants,
                TILE_TOKENS=self.way.tile_tokens,
                SHARE=by_expert.share,
                PER_TOKEN=product.per_token,
            ),
            product.token_table(target, product.per_token)
            | by_expert.sorting
            | {"routes": routing.routes},
            (routing.experts, 1, 1),
            {"route_count": _routes(product), "place_count": by_expert.tokens},
        )
        yield from self.way.dispatches(by_expert, target)
        if routing.gathers:
            width = product.rows[0]
            yield per_element(
                "moe_sum",
                target,
                product.ending | {"routes": routing.routes, "terms": by_expert.ending["result"]},
                product.push | {"count": product.tokens * width, "width": width},
                routing.constants
                | {
                    "RESIDUAL": product.epilogue is Epilogue.RESIDUAL,
                    "BIASED": product.options["BIASED"],
                },
            )


def expert_variants(product: Product, target: Target) -> list[Direct | Sorted]:
    routing = _routing(product)
    each = _routes(product) / routing.experts
    ways: list[Direct | Sorted] = []
    if each >= _BREAK_EVEN and product.tokens > _MOST_TOKENS_THAT_PICK:
        ways += map(Sorted, _sorted_ways(product, target, each))
    if not ways or each <= _BREAK_EVEN:
        recipes = GATHER_INT8 if routing.gathers else SPREAD_INT8
        ways[:0] = map(Direct, matvec_variants(_direct(product), target, 1, recipes))
    return list(dict.fromkeys(ways))


def _sorted_ways(product: Product, target: Target, each: float) -> Sequence[_SortedWay]:
    def fits(way: Matmul | PlainMatmul | Fragments) -> bool:
        return way.fits(_sorted(product, way.tile_tokens), target)

    terms_bytes = _routes(product) * product.rows[0] * 4
    if terms_bytes > target.device.max_binding_bytes:
        return []
    suited = next(variants for most, variants in FRAGMENTS.items() if each <= most)
    one_expert = replace(product, tokens=round(each) or 1)
    tiles = (replace(way, splits=1) for way in matmul_variants(one_expert, target))
    for ways in (fitting_fragments(one_expert, target, suited), tiles):
        if fitting := [*filter(fits, ways)]:
            return fitting
    plain = plain_variants(one_expert, target) if each >= _FEWEST_FOR_PLAIN_TILES else []
    at_once = 8 if each > 4 else 4 if each > 1 else 2
    return [
        *matvec_variants(_sorted(product, 1), target, at_once),
        *filter(fits, (replace(way, splits=1) for way in plain)),
    ]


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
    if routing.router and can_pick and product.tokens <= _MOST_TOKENS_THAT_PICK:
        options |= {"PICKS": True, **routing.picking}
        ending = routing.router | {"picked": routing.routes}
    return replace(sized, options=options, ending=product.ending | ending)


def _sorted(product: Product, tile_tokens: int) -> Product:
    """Each expert's routes are padded to a whole tile, so each gets `tile_tokens - 1` spare."""
    routing, routes = _routing(product), _routes(product)
    places = (
        (routes + min(routes, routing.experts) * (tile_tokens - 1)) // tile_tokens * tile_tokens
    )
    by_expert = replace(
        product,
        tokens=places,
        options=product.options | {"SORTED": True},
        sorting={"sorted": Temp(places * _SORTED_ROUTE_BYTES), "places": Temp(routes * 4)},
        push=product.push | {"token_count": places},
    )
    if not routing.gathers:
        return replace(by_expert, share=routing.count)
    return replace(
        by_expert,
        x_rows=routes,
        epilogue=Epilogue.PLAIN,
        options=by_expert.options | {"BIASED": False},
        ending={"result": Temp(routes * product.rows[0] * 4)},
        push=by_expert.push | {"first_row": 0, "result_width": product.rows[0]},
    )


def _pick(product: Product, target: Target) -> Iterator[Dispatch]:
    routing = _routing(product)
    if routing.router:
        bindings = routing.router | {"picked": routing.routes}
        yield _topk(bindings, product.tokens, target, routing.constants | routing.picking)


def _topk(
    bindings: dict[str, Operand], rows: int, target: Target, constants: dict[str, int]
) -> Dispatch:
    threads = target.threads(1)
    return Dispatch(
        kernel("topk", threads, **constants), bindings, long_x(rows), {"token_count": rows}
    )


def lower_topk(node: Node, target: Target) -> Iterator[Dispatch]:
    logits, router = target.buffers[node.inputs[0]], Router.of(node)
    sizes = {"ROUTES": int(params_of(node)["count"]), "EXPERTS": logits.width}
    bindings = target.operands(router.operands | {"picked": node.outputs[0]})
    yield _topk(bindings, target.rows(logits.name), target, sizes | router.constants)
