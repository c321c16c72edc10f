"""The types that both sides of the child process know."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from numpy.typing import NDArray

Runnable: TypeAlias = Path | bytes
Feeds: TypeAlias = Mapping[str, NDArray[Any]]
Outputs: TypeAlias = dict[str, Any]
Shapes: TypeAlias = Mapping[str, tuple[int, ...]]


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


class KernelEntry(NamedTuple):
    """One kernel of a standard op. `types` are those that each type parameter may have."""

    op_type: str
    versions: range
    types: Mapping[str, list[str]]


@dataclass(frozen=True)
class Assignment:
    """Where a compiler put each node. `taken` is by node name, without the nodes that it removed or renamed.

    `partitions` is None if it makes none. `figures` are its own counts of work, such as cycles or kernels.
    """

    partitions: int | None
    taken: dict[str, bool]
    ops_on_cpu: list[str]
    figures: dict[str, int] = field(default_factory=dict)
