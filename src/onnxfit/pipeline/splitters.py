"""The last step of a job: a split to a memory budget or by ratio."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from fractions import Fraction

from onnxfit import limits, quantities
from onnxfit.errors import UsageError, unknown_name
from onnxfit.graph import nodes, values
from onnxfit.qdq.unsigned import Uint8Activations
from onnxfit.report import SplitRegion
from onnxfit.rewrite.driver import Driver
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.optimizer import Optimizer, Selection
from onnxfit.splitting import budget, channels, ratio
from onnxfit.splitting.budget import Budget, Shortfall
from onnxfit.splitting.ratio import Ratio
from onnxfit.targets.target import Target

_AXES = ("h", "w", "n", "cin", "cout")


def parse_budget(size: int | str | None, extra_work: float | str | None, target: Target) -> Budget | None:
    """Extra work is a share such as 0.25 as a number, and a percentage such as `25` or `25%` as text."""
    if size is None:
        if extra_work is not None:
            raise UsageError("--max-extra-work needs --memory-budget")
        return None
    try:
        cap = float(extra_work.strip().removesuffix("%")) / 100 if isinstance(extra_work, str) else extra_work
    except ValueError:
        cap = math.nan
    if cap is not None and not cap >= 0:
        raise UsageError(f"'{extra_work}' is not an amount of extra work; write a percentage like 25%")
    limit = None if str(size).strip().lower() == "min" else quantities.parse_bytes(str(size))
    return Budget(limit, cap, target.loops)


def parse_ratio(shares: Sequence[float], axis: str, devices: Sequence[str]) -> Ratio:
    if not 2 <= len(shares) <= limits.MAX_SPLIT_PARTS:
        raise UsageError(f"a ratio needs from 2 to {limits.MAX_SPLIT_PARTS} shares, as in 1:2:1")
    if not all(0 < share < math.inf for share in shares):
        raise UsageError(f"every share of the ratio has to be positive, and {min(shares):g} is zero or negative")
    if (name := axis.strip().lower()) not in _AXES:
        raise unknown_name("axis", axis, _AXES)
    if devices and len(devices) != len(shares):
        raise UsageError(f"the ratio has {len(shares)} shares, but there are {len(devices)} devices")
    return Ratio([Fraction(str(share)) for share in shares], name, devices)


@dataclass
class Split:
    """What was done."""

    regions: list[SplitRegion] = field(default_factory=list)
    shortfall: Shortfall | None = None


def split(driver: Driver, request: Budget | Ratio, optimizers: Sequence[Optimizer], notes: list[str]) -> Split:
    """The optimizers then run again: they cancel a Concat against a matching split, and keep parts apart."""
    done, graph = Split(), driver.context.model.graph
    driver.refresh()
    if isinstance(request, Budget):
        budget.check_static(graph)
        if any(values.static_shape(value) is None for value in nodes.fed_inputs(graph)):
            notes.append("The batch is dynamic; memory was planned for a batch of 1.")
        if request.is_met_by(graph):
            notes.append(f"The model already fits {quantities.format_bytes(request.limit or 0)}, so nothing was split.")
            return done
        if request.use_loops:  # a stock session would run the bands of an int8 region in float
            driver.run([Uint8Activations()])
            driver.refresh()

    def apply(editor: Editor) -> None:
        if isinstance(request, Budget):
            done.regions, done.shortfall = budget.fit(editor, request, notes)
        else:
            done.regions = (channels if request.axis in ("cin", "cout") else ratio).split(editor, request)

    driver.apply("memory-budget" if isinstance(request, Budget) else "split", Selection((), apply))
    driver.run(optimizers)
    return done
