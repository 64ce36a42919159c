"""The NumPy versions of the ops that make a mixture of experts."""

import numpy as np

from lahar.protocol.values import Array
from lahar.worker.host.attention import softmax


def softmax_topk(logits: Array, count: int, over: str) -> Array:
    """Of equal logits, the one with the lower index comes first."""
    ids = np.argsort(-logits, axis=-1, kind="stable")[..., :count]
    if over == "all":
        weights = np.take_along_axis(softmax(logits), ids, -1)
    else:
        weights = softmax(np.take_along_axis(logits, ids, -1))
    return np.stack([ids, weights], -1, dtype=np.float32)


def routed_products(x: Array, routes: Array, stack: Array) -> Array:
    """Each route's row of x, which may be shared by a token's routes, times its expert's matrix."""
    ids = np.nan_to_num(routes[..., 0]).clip(0, len(stack) - 1).astype(np.int32)
    rows = np.broadcast_to(x, (*ids.shape, x.shape[-1]))
    products = np.empty((*ids.shape, stack.shape[1]), np.float32)
    for expert in np.unique(ids):
        products[ids == expert] = rows[ids == expert] @ stack[expert].T
    return products
