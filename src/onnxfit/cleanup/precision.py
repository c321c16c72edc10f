"""Says when folding a scale or a shift into a layer would overflow, underflow or cancel."""

from __future__ import annotations

import numpy as np

from onnxfit.graph.tensors import Array

# A sum that cancels keeps the rounding error of its terms. Terms may be so large that this error, beside a
# result of about 1, stays under this. In float32 that admits the mean of an 8-bit image.
_CANCELLATION_ERROR = 2.0**-15


def range_fault(weights: Array, scale: Array) -> str | None:
    """`weights` is [groups, before, channels of one group, after], and `scale` has a factor for each channel."""
    if not weights.size:
        return None
    limits = np.finfo(weights.dtype)
    magnitudes = np.abs(weights)
    factors = np.abs(scale)
    with np.errstate(all="ignore"):
        largest = magnitudes.max((1, 3)).reshape(-1) * factors
        typical = magnitudes.mean((1, 3), dtype=np.float64).reshape(-1)
        vanishes = (typical * factors < limits.tiny) & (typical > 0) & (factors > 0) & (factors < 1)
    if not (largest <= limits.max).all():
        return "the scaled weights would overflow"
    # Trained float32 layers have dead channels near the smallest number, whose rounding changes nothing.
    is_lost = vanishes.any() if weights.dtype == np.float16 else vanishes.all()
    return "the scaled weights would underflow" if is_lost else None


def fits(numbers: Array, like: Array) -> bool:
    return bool((np.abs(numbers) <= np.finfo(like.dtype).max).all())


def largest_term(like: Array) -> float:
    """The size up to which a term may cancel, in the type of this array."""
    return _CANCELLATION_ERROR / float(np.finfo(like.dtype).eps)
