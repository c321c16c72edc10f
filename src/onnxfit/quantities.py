"""Sizes, shapes and lists as people type and read them."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

from onnxfit.errors import UsageError

# Any number of this many digits fits an int64.
MOST_DIGITS = 18
_NAMED_IN_A_LIST = 3
_SIZE = re.compile(r"(\d+\.?\d*(?:e\+?\d{1,2})?|\.\d+)\s*(?:([kmgt])(i?)b?|b|bytes?)?")


def parse_bytes(text: str) -> int:
    """`64MiB` and `64M` count in 1024s, as in container limits; `64MB` counts in 1000s."""
    spelled = text.strip().lower().replace("_", "")
    if not (match := _SIZE.fullmatch(spelled)) or float(match[1]) <= 0:
        raise UsageError(f"'{text}' is not a size; write it like 64MiB, 1.5GB or 65536")
    base = 1000 if spelled.endswith("b") and not match[3] else 1024
    return round(float(match[1]) * math.pow(base, " kmgt".index(match[2] or " ")))


def format_bytes(count: int) -> str:
    if count < 1024:
        return f"{count} B"
    power = min(4, (count.bit_length() - 1) // 10)
    return f"{count / 1024**power:.1f} {' KMGT'[power]}iB"


def format_count(count: int) -> str:
    if count < 10_000:
        return str(count)
    power = min(4, int(math.log10(count)) // 3)
    return f"{count / 1000**power:.1f} {' kMGT'[power]}"


def shape_parts(text: str) -> list[str]:
    """Between commas, an x may be part of a name."""
    return _parts(text, "," if re.search(r",.*[a-wyz_]|[a-wyz_].*,", text.lower()) else ",xX*\N{MULTIPLICATION SIGN}")


def parse_numbers(text: str, separators: str = ",;") -> tuple[float, ...]:
    try:
        numbers = tuple(map(float, _parts(text, separators)))
    except ValueError:
        numbers = ()
    if not numbers or not all(map(math.isfinite, numbers)):
        example = separators[0].join("123")
        raise UsageError(f"'{text}' is not a list of numbers; write it like {example}")
    return numbers


def parse_names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def some(items: Sequence[str]) -> str:
    """A list that stays short."""
    rest = len(items) - _NAMED_IN_A_LIST
    return ", ".join(items[:_NAMED_IN_A_LIST]) + (f" and {rest} more" if rest > 0 else "")


def _parts(text: str, separators: str) -> list[str]:
    bare = text.strip().strip("[]()").strip().removesuffix(",")
    return re.split(rf"\s*[{re.escape(separators)}]\s*|\s+", bare) if bare else []
