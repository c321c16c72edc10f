"""Turns the forms that callers may write an option in into the one that the pipeline takes."""

from __future__ import annotations

import math
import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

from onnxfit import quantities
from onnxfit.errors import UsageError
from onnxfit.layout import interface
from onnxfit.pipeline.preparation import UNNAMED
from onnxfit.runtime.base import Feeds
from onnxfit.verifier import given as user_data
from onnxfit.verifier.precision import Bounds

Shape: TypeAlias = str | Sequence[int]
Shapes: TypeAlias = Shape | Mapping[str, Shape] | None
Layouts: TypeAlias = str | Mapping[str, str] | None
Names: TypeAlias = str | Iterable[str]
Numbers: TypeAlias = str | float | Sequence[float] | None
Data: TypeAlias = str | os.PathLike[str] | Feeds | None

_TUNE_SECONDS = 60.0
_MOST_THREADS = 1024


def shapes(given: Shapes) -> dict[str, tuple[int, ...]]:
    by_name = {} if given is None else given if isinstance(given, Mapping) else {UNNAMED: given}
    return {name: _shape(shape) for name, shape in by_name.items()}


def _shape(given: Shape) -> tuple[int, ...]:
    try:
        shape = quantities.parse_shape(given) if isinstance(given, str) else tuple(map(operator.index, given))
    except TypeError:
        shape = (-1,)
    if min(shape, default=0) < 0:
        raise UsageError(f"{given!r} is not a shape: each length has to be a whole number, 0 or more")
    return shape


def layouts(given: Layouts) -> dict[str, str]:
    by_name = {} if given is None else given if isinstance(given, Mapping) else {interface.ALL: given}
    return {name: interface.parse_layout(layout) for name, layout in by_name.items()}


def names(given: Names) -> list[str]:
    return quantities.parse_names(given) if isinstance(given, str) else list(given)


def numbers(given: Numbers, separators: str = ",;") -> tuple[float, ...]:
    if given is None or isinstance(given, str):
        return () if given is None else quantities.parse_numbers(given, separators)
    return tuple(map(float, given)) if isinstance(given, Iterable) else (float(given),)


def data(given: Data) -> Feeds | None:
    return None if given is None else user_data.read(Path(given) if isinstance(given, str | os.PathLike) else given)


def bounds(rtol: float | None, atol: float | None) -> Bounds | None:
    if rtol is None and atol is None:
        return None
    if any(bound is not None and not 0 <= bound < math.inf for bound in (rtol, atol)):
        raise UsageError("a tolerance has to be a number, 0 or more")
    return Bounds(0.0 if rtol is None else rtol, 0.0 if atol is None else atol)


def threads(count: int | None, *, is_timed: bool) -> int | None:
    """None if nothing is timed."""
    if count is not None and not is_timed:
        raise UsageError("--threads is for timing; add --profile or --tune")
    if count is not None and not (isinstance(count, int) and 1 <= count <= _MOST_THREADS):
        raise UsageError(f"--threads has to be a whole number from 1 to {_MOST_THREADS}")
    if not is_timed:
        return None
    return 1 if count is None else count


def tune_seconds(seconds: float | None, *, tune: bool) -> float | None:
    """None if nothing is tuned."""
    if seconds is None:
        return _TUNE_SECONDS if tune else None
    if not tune:
        raise UsageError("--tune-seconds is the time for --tune; add that")
    if not 0 < seconds < math.inf:
        raise UsageError("--tune-seconds has to be a number above 0")
    return seconds
