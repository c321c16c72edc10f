"""The last step of a job: a split to a memory budget or by ratio."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

from onnxfit import limits, quantities
from onnxfit.cleanup.chains import MergeChains
from onnxfit.errors import UsageError, unknown_name
from onnxfit.qdq.propagation import WrapIntegerOps
from onnxfit.report import SplitRegion
from onnxfit.rewrite.driver import Driver
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.optimizer import Optimizer, Selection
from onnxfit.splitting import budget, channels, ratio
from onnxfit.splitting.budget import Budget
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
class _Step:
    request: Budget | Ratio
    notes: list[str]
    regions: Sequence[SplitRegion] = ()

    def apply(self, editor: Editor) -> None:
        if isinstance(self.request, Budget):
            self.regions = budget.fit(editor, self.request, self.notes)
        else:
            self.regions = (channels if self.request.axis in ("cin", "cout") else ratio).split(editor, self.request)


def split(driver: Driver, request: Budget | Ratio, optimizers: Sequence[Optimizer], notes: list[str]) -> list[SplitRegion]:
    """Only passes that keep the parts and their order run afterwards."""
    step = _Step(request, notes)
    driver.refresh()
    driver.apply("memory-budget" if isinstance(request, Budget) else "split", Selection((), step.apply))
    if isinstance(request, Ratio):
        driver.run([MergeChains()])  # a Concat and the matching split after it cancel
    elif not request.use_loops:
        driver.run([optimizer for optimizer in optimizers if optimizer.name == WrapIntegerOps.name])
    return list(step.regions)
