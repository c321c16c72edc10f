"""Any output of a run as one array, and whether what it held was worth comparing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxfit.graph.tensors import Array


@dataclass(frozen=True)
class Output:
    """`form` spells the type and shape, and has to be equal. A sequence or a map is joined into one row."""

    form: str
    elements: Array

    @staticmethod
    def of(result: Any) -> Output:
        if isinstance(result, np.ndarray):
            return Output(f"{result.dtype}{list(result.shape)}", result)
        if isinstance(result, dict):
            keys = sorted(result)
            return Output(f"a map of {keys}", np.array([result[key] for key in keys]))
        if isinstance(result, list) and result:
            parts = [Output.of(part) for part in result]
            form = f"a sequence of {', '.join(part.form for part in parts)}"
            return Output(form, np.concatenate([part.elements.reshape(-1) for part in parts]))
        return Output("absent" if result is None else "an empty sequence", np.zeros(0))


def silence(seen: Sequence[Array], step: float) -> str | None:
    """Why these results of one output, from different inputs, would hide a fault. None if they would not."""
    filled = [array for array in seen if array.size]
    if not filled:
        return "empty"
    if filled[0].dtype.kind not in "biuf":
        return None if len({item for array in filled for item in array.flat}) > 1 else "constant"
    finite = [part for array in filled if (part := array[np.isfinite(array)]).size]
    if not finite:
        return "NaN or infinite"
    lows = [float(part.min()) for part in finite]
    highs = [float(part.max()) for part in finite]
    if len(seen) == 1 and seen[0].size == 1:  # one number cannot vary, and 0 is what a closed gate gives
        return None if highs[0] else "constant"
    if max(highs) - min(lows) <= step:
        return "constant"
    if len(finite) == 1 or len(set(lows)) > 1 or len(set(highs)) > 1:
        return None
    # The same range on every input may be a bias behind a closed gate.
    first, *others = finite
    return None if any(_varies(first, other) for other in others) else "constant"


def _varies(first: Array, other: Array) -> bool:
    if other.size == first.size:
        return not np.array_equal(other, first)
    return other.dtype.kind != "f" or not np.array_equal(np.unique(other), np.unique(first))
