"""Matrices times many tokens, on a device without cooperative matrices."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from lahar.worker.kernels.dispatch import Dispatch, Target, kernel
from lahar.worker.kernels.matmul import Tiled
from lahar.worker.kernels.matrices import decoding_bytes
from lahar.worker.kernels.matvec import arrange_f32, round_to_int8
from lahar.worker.kernels.products import Product

_GROUPS_PER_COMPUTE_UNIT = 4
_SMALLEST, _LARGEST = (64, 16, 4, 4), (128, 128, 8, 8)
# By the most tokens that they suit. A workgroup's rows and tokens, and a thread's.
TILINGS = {
    16: ((128, 16, 4, 4), (64, 16, 4, 4)),
    32: ((128, 32, 4, 4), (128, 32, 8, 4)),
    2**31: ((128, 64, 4, 8), (64, 64, 4, 4), _LARGEST, (128, 64, 8, 8)),
}


@dataclass(frozen=True)
class PlainMatmul(Tiled):
    """See shaders/include/matmul.glsl."""

    int8: bool
    rows_each: int
    tokens_each: int
    straight: bool = False

    @property
    def threads(self) -> int:
        return self.group_rows * self.group_tokens // (self.rows_each * self.tokens_each)

    def fits(self, product: Product, target: Target) -> bool:
        device, rows, tokens = target.device, self.group_rows, self.group_tokens
        row_bytes, token_bytes, row_registers = (48, 40, 12) if self.int8 else (128, 128, 4)
        shared_bytes = (rows * row_bytes + tokens * token_bytes) * self.stride // 32 + 1024
        registers = self.rows_each * (self.tokens_each + row_registers)
        return (
            super().fits(product, target)
            and shared_bytes + decoding_bytes(product.types) <= device.max_shared_bytes
            and self.threads <= device.max_threads
            and self.threads % device.subgroup_size == 0
            and 3 * registers <= 2 * device.registers
        )

    def dispatches(self, product: Product, target: Target) -> Iterator[Dispatch]:
        x = product.source
        if self.int8:
            x = yield from round_to_int8(product, target)
        elif product.has_norm:
            x = yield from arrange_f32(product, target, by_quad=False)
        name = "matmul_int8" if self.int8 else "matmul_float"
        each = {"ROWS_EACH": self.rows_each, "TOKENS_EACH": self.tokens_each}
        ahead = not target.device.has_few_registers
        shader = kernel(name, self.threads, **each, AHEAD=ahead, STRAIGHT=self.straight)
        yield from self._multiplied(shader, x, product, target, {})


def plain_variants(product: Product, target: Target) -> list[PlainMatmul]:
    int8 = product.types[0].is_quantised and target.device.int8_dot
    stride = 64 if int8 and product.columns % 64 == 0 else 32
    groups = _GROUPS_PER_COMPUTE_UNIT * target.compute_units

    def fitting(*tilings: tuple[int, int, int, int]) -> list[PlainMatmul]:
        whole = (PlainMatmul(*each[:2], stride, int8, *each[2:]) for each in tilings)
        found = (way.split(product, groups) for way in whole)
        return [way for way in found if way.fits(product, target)]

    if target.device.kind == "software":
        return fitting(_SMALLEST)
    suited = next(tilings for most, tilings in TILINGS.items() if product.tokens <= most)
    ways = fitting(*suited) or fitting(_SMALLEST)
    if _LARGEST in suited and not (int8 or target.device.has_few_registers):
        ways += (replace(way, straight=True) for way in fitting(_LARGEST))
    return ways
