"""Turns the options that ask for a change into a request."""

from __future__ import annotations

import operator
import re
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import onnx_ir as ir

from onnxfit import quantities
from onnxfit.changes import opsets
from onnxfit.changes.request import DEFAULT_MAX_ERROR, Ends, Levels, OpenShape
from onnxfit.errors import UsageError, unknown_name

Shape: TypeAlias = str | Sequence[int | str | None]
OpenShapes: TypeAlias = Shape | Mapping[str, Shape] | None

_TYPES = {
    **dict.fromkeys(("float16", "fp16", "f16", "half"), ir.DataType.FLOAT16),
    **dict.fromkeys(("float32", "fp32", "f32", "float"), ir.DataType.FLOAT),
    **dict.fromkeys(("int32", "i32"), ir.DataType.INT32),
    **dict.fromkeys(("uint8", "u8"), ir.DataType.UINT8),
}
_FLOATS = frozenset({ir.DataType.FLOAT16, ir.DataType.FLOAT})
_OPEN = (None, -1, "-1", "?", "None", "none")


def open_shapes(given: OpenShapes) -> dict[str, OpenShape]:
    by_name = {} if given is None else given if isinstance(given, Mapping) else {"": given}
    return {name: _open_shape(shape) for name, shape in by_name.items()}


def _open_shape(given: Shape) -> OpenShape:
    try:
        parts = quantities.shape_parts(given) if isinstance(given, str) else given
        if isinstance(given, str) and not parts:
            raise ValueError
        return tuple(None if part in _OPEN else _length_or_name(part) for part in parts)
    except (TypeError, ValueError):
        raise UsageError(
            f"{given!r} is not a shape; write whole numbers like 1,3,224,224, with ? or a name for a dynamic axis"
        ) from None


def _length_or_name(given: object) -> int | str:
    if isinstance(given, str) and given.strip().isidentifier():
        return given.strip()
    length = int(given) if isinstance(given, str) else operator.index(given)  # type: ignore[arg-type]
    if not 0 <= length < 10**quantities.MOST_DIGITS:
        raise ValueError
    return length


def batch(given: int | str | None) -> int | str | None:
    if given is None:
        return None
    try:
        size = "batch" if given in _OPEN else _length_or_name(given)
    except (TypeError, ValueError):
        size = 0
    if size == 0:
        raise UsageError(f"{given!r} is not a batch; write a number above 0, or a name such as 'batch' for any size")
    return size


def dims(given: Mapping[str, int | str] | None) -> dict[str, int]:
    found = {}
    for name, length in ({} if given is None else given).items():
        if not name or not re.fullmatch(rf"\d{{1,{quantities.MOST_DIGITS}}}", str(length).strip()):
            raise UsageError(f"'{name}={length}' does not pin a length; write it like --dim sequence=128")
        found[name] = int(length)
    return found


def opset(given: int | str | None) -> int | None:
    if given is None:
        return None
    if not re.fullmatch(r"\d{1,4}", str(given).strip()):
        raise UsageError(f"{given!r} is not an opset; write a number such as 17")
    opsets.check(int(given))
    return int(given)


def precision(given: str | None) -> ir.DataType | None:
    if given is None:
        return None
    if (kind := _TYPES.get(str(given).strip().lower())) not in _FLOATS:
        raise UsageError(f"the precision has to be float16 or float32, not '{given}'")
    return kind


def max_error(given: float | str | None, kind: ir.DataType | None) -> float:
    """Text is in percent."""
    if given is None:
        return DEFAULT_MAX_ERROR
    if kind is not ir.DataType.FLOAT16:
        raise UsageError("--max-error is the bound for --precision float16; --rtol and --atol are for other changes")
    percent = re.fullmatch(r"\s*(\d*\.?\d+)\s*%\s*", given) if isinstance(given, str) else None
    share = float(percent[1]) / 100 if percent else given
    if isinstance(share, str) or not share > 0:
        raise UsageError(f"{given!r} is not a bound on the error; write a percentage such as 5%")
    return share


def element_types(given: str | None, kind: str) -> frozenset[ir.DataType]:
    """`kind` is 'input' or 'output'."""
    found = set()
    for name in quantities.parse_names("" if given is None else str(given).lower()):
        if name not in _TYPES:
            raise unknown_name(f"{kind} type", name, ("uint8", "float16", "float32", "int32"))
        found.add(_TYPES[name])
    if found >= _FLOATS:
        raise UsageError(f"--{kind}-type cannot be both float16 and float32")
    return frozenset(found)


def ends(input_type: str | None, output_type: str | None, span: Sequence[float], output_format: str | None) -> Ends:
    outputs = element_types(output_type, "output")
    frame = "rgb" if output_format is None else output_format.strip().lower()
    if frame not in ("rgb", "rgba"):
        raise unknown_name("output format", frame, ("rgb", "rgba"))
    if span and (len(span) != 2 or span[0] >= span[1]):
        raise UsageError("--output-range needs the numbers that stand for black and white, such as 0,1 or -1,1")
    if span and ir.DataType.UINT8 not in outputs and frame != "rgba":
        raise UsageError("--output-range is for --output-type uint8")
    inputs = element_types(input_type, "input") - {ir.DataType.UINT8}
    return Ends(inputs, outputs, Levels(*span) if span else Levels(), frame == "rgba")
