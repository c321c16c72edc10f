"""The types that both sides of the child process know."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from numpy.typing import NDArray

Runnable: TypeAlias = Path | bytes
Feeds: TypeAlias = Mapping[str, NDArray[Any]]
Outputs: TypeAlias = dict[str, Any]


class RunError(Exception):
    """The runtime could not load or run a model, or died trying."""


class OutOfTimeError(RunError):
    """The call passed its limit of time, and was ended."""


class OutOfMemoryError(RunError):
    """The call passed its limit of memory, or the machine's."""


@dataclass(frozen=True)
class Allowance:
    """What one call may take. `bytes` counts beyond what the child holds already; None is all that is free."""

    seconds: float
    bytes: int | None = None
