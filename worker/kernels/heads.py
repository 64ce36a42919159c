"""QKV with biases or a norm for each head: the matrices first, and then all that follows them."""

from dataclasses import replace

from lahar.worker.kernels.dispatch import Dispatch, Target, Temp, ceil_div, kernel, long_y
from lahar.worker.kernels.products import Product
from lahar.worker.kernels.projection import Epilogue, Heads


def in_two(product: Product, heads: Heads, target: Target) -> tuple[Product, Dispatch]:
    width, threads = sum(product.rows), target.threads(128)
    stacked = Temp(product.tokens * width * 4)
    first = replace(
        product,
        epilogue=Epilogue.STACKED,
        ending={"result": stacked},
        options={},
        push=product.push | {"result_width": width},
    )
    weights = {
        f"{role}{part}": target.operand(name)
        for role, names in (("bias", heads.biases), ("gain", heads.gains))
        for part, name in enumerate(names)
    }
    lanes = width // product.options["HEAD_DIM"] * min(target.device.subgroup_size, 64)
    constants = {"BIASED": bool(heads.biases), "NORM": bool(heads.gains)}
    return first, Dispatch(
        kernel("heads", threads, **product.epilogue_constants | constants),
        product.ending | weights | {"stacked": stacked},
        long_y(ceil_div(lanes, threads), product.tokens),
        product.push | {"eps": heads.eps},
    )
