"""Scaled dot-product attention."""

import math

import numpy as np

from polycast.tracing.activations import softmax
from polycast.tracing.tensor import Operand, Tensor


def apply_attention(
    query: Operand,
    key: Operand,
    value: Operand,
    *,
    mask: Operand = None,
    causal: bool = False,
    scale: float | None = None,
) -> tuple[Operand, Operand]:
    """softmax(scale · Q Kᵀ + mask) V, and the softmax itself.

    Each is (..., heads, positions, features); fewer heads of keys and values are shared in turn.
    A boolean mask is true where attention is allowed. A query that may see nothing gives zeros.
    """
    if min(query.ndim, key.ndim) > 2 and 1 < key.shape[-3] < query.shape[-3]:
        share_count = query.shape[-3] // key.shape[-3]
        key, value = np.repeat(key, share_count, -3), np.repeat(value, share_count, -3)
    factor = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    scores = (query * factor) @ np.swapaxes(key, -1, -2)
    allowed = np.tri(*scores.shape[-2:]) == 1 if causal else np.True_
    if isinstance(mask, Tensor):
        scores = scores + mask
    elif mask is not None and mask.dtype == bool:
        allowed = allowed & mask
    elif mask is not None:
        allowed = allowed & (mask > -np.inf)
        scores = scores + np.where(mask > -np.inf, mask, 0.0)
    weights = softmax(scores, allowed=allowed)
    return weights @ value, weights
