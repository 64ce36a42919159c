"""Sizes that depend on named dimensions, such as `batch*length` or `(height+1)//2`.

Each has one canonical text, so that two ways to reach a size usually compare equal. They are
polynomials, whose variables are names, and the quotients and minima that do not simplify.
"""

import ast
import math
import operator
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import Any, NamedTuple, TypeAlias

from lahar.protocol.errors import GraphError

Size: TypeAlias = int | str

_MAX_TERMS, _MAX_CHARACTERS = 16, 256
_OPERATORS: Mapping[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}


class _Quotient(NamedTuple):
    dividend: "Formula"
    divisor: "Formula"

    def __str__(self) -> str:
        return f"(({self.dividend})//({self.divisor}))"


@dataclass(frozen=True)
class _Minimum:
    sizes: tuple["Formula", ...]

    def __str__(self) -> str:
        return f"min({','.join(map(str, self.sizes))})"


_Product: TypeAlias = tuple[str | _Quotient | _Minimum, ...]


@dataclass(frozen=True)
class Formula:
    terms: tuple[tuple[_Product, int], ...]

    @staticmethod
    def of(size: "Size | Formula") -> "Formula":
        if isinstance(size, Formula):
            return size
        return _parsed(size) if isinstance(size, str) else _sum([((), int(size))])

    @property
    def size(self) -> Size:
        if any(product for product, _ in self.terms):
            return str(self)
        return sum(factor for _, factor in self.terms)

    @property
    def is_negative(self) -> bool:
        """Whether it is minus a formula that has no minus in it, and so cannot be positive."""
        return bool(self.terms) and "-" not in str(self * -1)

    def __str__(self) -> str:
        def text(product: _Product, factor: int) -> str:
            number = [str(abs(factor))] if abs(factor) != 1 or not product else []
            return "+-"[factor < 0] + "*".join([*number, *map(str, product)])

        return "".join(text(*term) for term in self.terms).removeprefix("+") or "0"

    def __add__(self, other: "Size | Formula") -> "Formula":
        return _sum([*self.terms, *Formula.of(other).terms])

    def __sub__(self, other: "Size | Formula") -> "Formula":
        return self + Formula.of(other) * -1

    def __mul__(self, other: "Size | Formula") -> "Formula":
        return _sum((a + b, m * n) for a, m in self.terms for b, n in Formula.of(other).terms)

    def __floordiv__(self, other: "Size | Formula") -> "Formula":
        if not (divisor := Formula.of(other)).terms:
            raise GraphError("a size is divided by zero")
        (shared, by), *more = divisor.terms
        lacks = any(Counter(shared) - Counter(product) for product, _ in self.terms)
        if more or lacks or by < 0:
            return Formula.of(1) if self == divisor else _sum([((_Quotient(self, divisor),), 1)])
        terms = [(tuple((Counter(p) - Counter(shared)).elements()), n) for p, n in self.terms]
        whole, rest = _sum((p, n // by) for p, n in terms), _sum((p, n % by) for p, n in terms)
        match [term for term in rest.terms if term[0]]:
            case []:
                return whole
            case [((_Quotient(inner, Formula((((), first),))),), 1)] if first > 0:
                return whole + (inner + dict(rest.terms).get((), 0) * first) // (first * by)
        return whole + _sum([((_Quotient(rest, Formula.of(by)),), 1)])

    def at_most(self, other: "Size | Formula") -> "Formula":
        if isinstance(excess := (self - other).size, int):
            return self - max(0, excess)
        return _sum([((_Minimum(tuple(sorted([self, Formula.of(other)], key=str))),), 1)])

    def at(self, sizes: Mapping[str, int]) -> int:
        def value(part: str | _Quotient | _Minimum) -> int:
            if isinstance(part, str):
                return sizes[part]
            if isinstance(part, _Minimum):
                return min(each.at(sizes) for each in part.sizes)
            return part.dividend.at(sizes) // (part.divisor.at(sizes) or 1)

        return sum(factor * math.prod(map(value, product)) for product, factor in self.terms)


def canonical(size: Size) -> Size:
    return Formula.of(size).size


def value_of(size: Size, sizes: Mapping[str, int]) -> int:
    if isinstance(size, int):
        return size
    return sizes[size] if size in sizes else _parsed(size).at(sizes)


def names_in(size: Size) -> set[str]:
    tree = ast.parse(str(canonical(size)).replace("min(", "("), mode="eval")
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def product(sizes: Iterable[Size]) -> Size:
    return reduce(operator.mul, sizes, Formula.of(1)).size


def may_equal(a: Size, b: Size) -> bool:
    """Each step checks its own sizes again, once they are numbers."""
    return a == b or isinstance(a, str) or isinstance(b, str)


def _sum(terms: Iterable[tuple[_Product, int]]) -> Formula:
    factors: Counter[_Product] = Counter()
    for parts, factor in terms:
        factors[tuple(sorted(parts, key=str))] += factor
    kept = sorted(((p, n) for p, n in factors.items() if n), key=lambda t: (not t[0], str(t[0])))
    if len(kept) > _MAX_TERMS or len(str(found := Formula(tuple(kept)))) > _MAX_CHARACTERS:
        raise GraphError("a size has too long a formula; give some dimensions as numbers")
    return found


@lru_cache(maxsize=4096)
def _parsed(text: str) -> Formula:
    def formula(node: ast.expr) -> Formula:
        match node:
            case ast.Name(name):
                return Formula((((name,), 1),))
            case ast.Constant(int(number)):
                return Formula.of(number)
            case ast.UnaryOp(ast.USub(), operand):
                return formula(operand) * -1
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return Formula.of(_OPERATORS[type(op)](formula(left), formula(right)))
            case ast.Call(ast.Name("min"), [left, right], []):
                return formula(left).at_most(formula(right))
        raise SyntaxError

    try:
        if len(text) > _MAX_CHARACTERS:
            raise SyntaxError
        return formula(ast.parse(text, mode="eval").body)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise GraphError(
            f"{text[:60]!r} is not a size: write a name, or join names and numbers by + - * //"
        ) from None
