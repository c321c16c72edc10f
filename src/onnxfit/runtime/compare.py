"""Decides whether two outputs are the same, given how they were computed."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxfit.graph.tensors import Array

# Errors are measured against the output's largest magnitude, since reassociation moves every
# element by an amount that follows the large ones.
_FLOAT32, _FLOAT16, _FLOOR = 1e-3, 2e-2, 1e-6
# One flipped rounding early in a quantized network grows on its way through.
_QUANTIZED_L2 = 0.05
# A near tie that falls the other way changes an index or a flag outright.
_DISCRETE_SHARE, _QUANTIZED_DISCRETE_SHARE = 0.002, 0.05


@dataclass(frozen=True)
class Tolerance:
    """`rtol` and `atol` replace the defaults by an elementwise test."""

    half_precision: bool = False
    quantized: bool = False
    step: float = 0.0
    discrete: bool = False
    rtol: float | None = None
    atol: float | None = None


@dataclass(frozen=True)
class Difference:
    error: float  # relative L2
    agrees: bool
    detail: str = ""


def difference(want: Any, got: Any, tolerance: Tolerance) -> Difference:
    if isinstance(want, dict) and isinstance(got, dict) and want.keys() == got.keys():
        return difference(np.array(list(want.values())), np.array([got[key] for key in want]), tolerance)
    if isinstance(want, list) and isinstance(got, list) and len(want) == len(got):
        parts = [difference(a, b, tolerance) for a, b in zip(want, got)]
        return max(parts, key=lambda part: (not part.agrees, part.error), default=Difference(0.0, True))
    if not isinstance(want, np.ndarray) or not isinstance(got, np.ndarray):
        return Difference(0.0, True) if want is got else Difference(math.inf, False, "it is of another kind")
    if (want.shape, want.dtype) != (got.shape, got.dtype):
        return Difference(math.inf, False, f"it is {got.dtype}{list(got.shape)}, not {want.dtype}{list(want.shape)}")
    if np.array_equal(want, got):
        return Difference(0.0, True)
    if want.dtype.kind not in "biuf":
        return Difference(math.inf, False, "its elements differ")
    return _numeric(want, got, tolerance)


def _numeric(want: Array, got: Array, tolerance: Tolerance) -> Difference:
    finite = np.isfinite(want)
    if not np.array_equal(want[~finite], got[~finite], equal_nan=True) or not np.isfinite(got[finite]).all():
        return Difference(math.inf, False, "it has NaN or infinity in other places")
    expected = want[finite].astype(np.float64)
    gap = np.abs(got[finite] - expected)
    worst, largest = float(gap.max(initial=0)), float(np.abs(expected).max(initial=0))
    error = float(np.linalg.norm(gap)) / max(float(np.linalg.norm(expected)), 1e-12)
    if tolerance.rtol is not None or tolerance.atol is not None:
        agrees = bool((gap <= (tolerance.atol or 0) + (tolerance.rtol or 0) * np.abs(expected)).all())
    elif tolerance.discrete:
        share = _QUANTIZED_DISCRETE_SHARE if tolerance.quantized else _DISCRETE_SHARE
        agrees = int(np.count_nonzero(want != got)) <= share * want.size
    elif tolerance.quantized:
        agrees = error <= _QUANTIZED_L2 or worst <= 1.001 * tolerance.step
    elif want.dtype.kind == "f":
        agrees = worst <= _FLOOR + (_FLOAT16 if tolerance.half_precision else _FLOAT32) * largest
    else:
        agrees = False
    return Difference(error, bool(agrees), f"it differs by up to {worst:.3g}, a relative error of {error:.2g}")
