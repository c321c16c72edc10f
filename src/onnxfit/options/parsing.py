"""Turns the forms that a user may write an option in into one form.

A function here raises UsageError where it has something to say. For any other failure, the table words the error.
"""

from __future__ import annotations

import math
import operator
import os
import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from onnxfit import limits, quantities
from onnxfit.errors import UsageError, unknown_name

# None leaves an axis as it is, and a string also names it.
OpenShape: TypeAlias = tuple[int | str | None, ...]

# The key of a value that was given without a name: it is for the only tensor that fits, or for all.
UNNAMED = ""

_MOST_THREADS = 1024
_WHITE = 255
_OPEN = (None, -1, "-1", "?", "None", "none")
_TYPES = {
    **dict.fromkeys(("float16", "fp16", "f16", "half"), "float16"),
    **dict.fromkeys(("float32", "fp32", "f32", "float"), "float32"),
    **dict.fromkeys(("int32", "i32"), "int32"),
    **dict.fromkeys(("uint8", "u8"), "uint8"),
}
_FLOATS = frozenset({"float16", "float32"})
_LAYOUTS = {
    **dict.fromkeys(("nchw", "chw", "ncw", "ncl", "ncdhw", "channels_first"), "nchw"),
    **dict.fromkeys(("nhwc", "hwc", "nwc", "nlc", "ndhwc", "channels_last"), "nhwc"),
}


def as_given(given: Any) -> Any:
    return given


def path(given: Any) -> Path:
    return Path(given)


def path_or_name(given: Any) -> str | Path:
    return given if isinstance(given, str) else Path(os.fspath(given))


def one_of(kind: str, *choices: str) -> Callable[[Any], str]:
    def parse(given: Any) -> str:
        if (choice := str(given).strip().lower()) not in choices:
            raise unknown_name(kind, str(given), choices)
        return choice

    return parse


def names(given: Any) -> tuple[str, ...]:
    return tuple(quantities.parse_names(given) if isinstance(given, str) else map(str.__str__, given))


def numbers(given: Any, separators: str = ",;") -> tuple[float, ...]:
    if isinstance(given, str):
        return quantities.parse_numbers(given, separators)
    return tuple(map(float, given)) if isinstance(given, Iterable) else (float(given),)


def _by_name(given: Any) -> Mapping[str, Any]:
    return given if isinstance(given, Mapping) else {UNNAMED: given}


def open_shapes(given: Any) -> dict[str, OpenShape]:
    return {name: _open_shape(shape) for name, shape in _by_name(given).items()}


def _open_shape(given: Any) -> OpenShape:
    try:
        parts = quantities.shape_parts(given) if isinstance(given, str) else given
        if isinstance(given, str) and not parts:
            raise ValueError
        return tuple(None if part in _OPEN else _length_or_name(part) for part in parts)
    except (TypeError, ValueError):
        raise UsageError(
            f"{given!r} is not a shape; write whole numbers like 1,3,224,224, with ? or a name for a dynamic axis"
        ) from None


def fixed_shapes(given: Any) -> dict[str, tuple[int, ...]]:
    return {name: _fixed_shape(shape) for name, shape in _by_name(given).items()}


def _fixed_shape(given: Any) -> tuple[int, ...]:
    shape = _open_shape(given)
    if len(lengths := tuple(length for length in shape if isinstance(length, int))) < len(shape):
        raise UsageError(f"{given!r} is not a shape with every length given; write whole numbers like 1,3,224,224")
    return lengths


def _length_or_name(given: Any) -> int | str:
    if isinstance(given, str) and given.strip().isidentifier():
        return given.strip()
    length = whole_number(given)
    if not 0 <= length < 10**quantities.MOST_DIGITS:
        raise ValueError
    return length


def whole_number(given: Any) -> int:
    return int(given) if isinstance(given, str) else operator.index(given)


def batch(given: Any) -> int | str:
    try:
        size = "batch" if given in _OPEN else _length_or_name(given)
    except (TypeError, ValueError):
        size = 0
    if size == 0:
        raise UsageError(f"{given!r} is not a batch; write a number above 0, or a name such as 'batch' for any size")
    return size


def named_lengths(given: Any) -> dict[str, int]:
    for name, length in given.items():
        if not name or not re.fullmatch(rf"\d{{1,{quantities.MOST_DIGITS}}}", str(length).strip()):
            raise UsageError(f"'{name}={length}' does not pin a length; write it like --dim sequence=128")
    return {name: int(length) for name, length in given.items()}


def opset(given: Any) -> int:
    if not re.fullmatch(r"\d{1,4}", str(given).strip()):
        raise UsageError(f"{given!r} is not an opset; write a number such as 17")
    return int(given)


def precision(given: Any) -> str:
    spelled = str(given).strip().lower()
    if (kind := _TYPES.get(spelled, spelled)) not in (*_FLOATS, "int8", "int4"):
        raise UsageError(f"the precision has to be float16, float32, int8 or int4, not '{given}'")
    return kind


def max_error(given: Any) -> float:
    """A share such as 0.05 as a number, or a percentage such as `5%` as text."""
    percent = re.fullmatch(r"\s*(\d*\.?\d+)\s*%\s*", given) if isinstance(given, str) else None
    share = float(percent[1]) / 100 if percent else given
    if isinstance(share, str) or not share > 0:
        raise UsageError(f"{given!r} is not a bound on the error; write a percentage such as 5%")
    return float(share)


def tolerance(given: Any) -> float:
    if not 0 <= float(given) < math.inf:
        raise UsageError("a tolerance has to be a number, 0 or more")
    return float(given)


def layouts(given: Any) -> dict[str, str]:
    found = {}
    for name, text in _by_name(given).items():
        if (layout := _LAYOUTS.get(text.strip().lower().replace("-", "_"))) is None:
            raise UsageError(f"'{text}' is not a layout; write nchw or nhwc")
        found[name] = layout
    return found


def element_types(given: Any) -> tuple[str, ...]:
    spelled = [name.lower() for name in names(given)]
    for name in spelled:
        if name not in _TYPES:
            raise unknown_name("element type", name, dict.fromkeys(_TYPES.values()))
    found = tuple(_TYPES[name] for name in spelled)
    if _FLOATS.issubset(found):
        raise UsageError("a type cannot be both float16 and float32")
    return found


def input_format(given: Any) -> str:
    if given.strip().lower() == "bgra":
        raise UsageError("for BGRA frames, write --input-format rgba --bgr")
    return one_of("input format", "rgb", "rgba", "nv12", "nv21")(given)


def yuv_matrix(given: Any) -> str:
    """Takes `BT.709`, `Rec. 709` and `709` alike."""
    number = re.fullmatch(r"(?:bt|rec)?[\s._-]*(\d+)", str(given).strip().lower())
    return one_of("YUV matrix", "bt601", "bt709")(f"bt{number[1]}" if number else given)


def yuv_range(given: Any) -> str:
    return one_of("YUV range", "limited", "full")(given)


def frame_size(given: Any) -> tuple[int, int]:
    width, height = map(whole_number, quantities.shape_parts(given) if isinstance(given, str) else given)
    if not all(1 <= side <= limits.MAX_FRAME_SIDE for side in (width, height)):
        raise UsageError(f"each side of --frame-size has to be from 1 to {limits.MAX_FRAME_SIDE:,} pixels")
    return width, height


def grey(given: Any) -> int:
    if not 0 <= (level := whole_number(given)) <= _WHITE:
        raise ValueError
    return level


def new_names(given: Any) -> dict[str, str]:
    for old, new in given.items():
        if not old.strip() or not new.strip():
            raise UsageError(f"'{old}={new}' does not rename anything; write it like --rename input.1=image")
    return {old.strip(): new.strip() for old, new in given.items()}


def black_and_white(given: Any) -> tuple[float, float]:
    span = numbers(given)
    if len(span) != 2 or not span[0] < span[1]:
        raise UsageError("--output-range needs the numbers that stand for black and white, such as 0,1 or -1,1")
    return span[0], span[1]


def streamed_axes(given: Any) -> dict[str, int]:
    for axis in _by_name(given).values():
        if not re.fullmatch(r"-?\d{1,4}", str(axis).strip()):
            raise UsageError(f"{axis!r} is not an axis; count from 0, as in --stream 2 or --stream audio=2")
    return {name: int(axis) for name, axis in _by_name(given).items()}


def chunk(given: Any) -> int:
    if not re.fullmatch(r"\d{1,9}", str(given).strip()) or not 1 <= int(given) <= limits.MAX_CHUNK_FRAMES:
        raise UsageError(f"--chunk has to be a whole number of frames, from 1 to {limits.MAX_CHUNK_FRAMES}")
    return int(given)


def memory_budget(given: Any) -> int | str:
    return "min" if str(given).strip().lower() == "min" else quantities.parse_bytes(str(given))


def extra_work(given: Any) -> float:
    """A share such as 0.25 as a number, or a percentage such as `25` or `25%` as text."""
    try:
        cap = float(given.strip().removesuffix("%")) / 100 if isinstance(given, str) else float(given)
    except ValueError:
        cap = math.nan
    if not cap >= 0:
        raise UsageError(f"'{given}' is not an amount of extra work; write a percentage like 25%")
    if not isinstance(given, str) and 1 < cap < math.inf:
        message = f"max_extra_work={given} is a share, so it allows {cap:.0%}; for {cap:g}% write '{cap:g}%'"
        warnings.warn(message, stacklevel=6)
    return cap


def seconds(given: Any) -> float:
    if not 0 < float(given) < math.inf:
        raise UsageError("--tune-seconds has to be a number above 0")
    return float(given)


def threads(given: Any) -> int:
    if not str(given).strip().isdecimal() or not 1 <= int(given) <= _MOST_THREADS:
        raise UsageError(f"--threads has to be a whole number from 1 to {_MOST_THREADS}")
    return int(given)


def pass_options(given: Any) -> dict[str, dict[str, Any]]:
    return {name: dict(settings) for name, settings in given.items()}


def shares(given: Any) -> tuple[float, ...]:
    found = numbers(given, ":,")
    if not 2 <= len(found) <= limits.MAX_SPLIT_PARTS:
        raise UsageError(f"a ratio needs from 2 to {limits.MAX_SPLIT_PARTS} shares, as in 1:2:1")
    if not all(0 < share < math.inf for share in found):
        raise UsageError(f"every share of the ratio has to be positive, and {min(found):g} is zero or negative")
    return found
