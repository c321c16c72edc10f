"""Asks the target's cost model whether a rewrite pays. It has to on each machine, since the file may run on any."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from onnxfit.analysis import cost_models
from onnxfit.analysis.blocked import Machine
from onnxfit.rewrite.optimizer import Context

Time: TypeAlias = Callable[[Machine], float]

# An estimate has to fall to this share to be believed.
_CLEAR_GAIN = 0.9


def machines(context: Context) -> Sequence[Machine]:
    """None for a target that has no blocked layout."""
    return cost_models.of(context.target).blocked_machines


def pays(context: Context, before: Time, after: Time, clear_gain: float = _CLEAR_GAIN) -> bool:
    """Whether no machine loses, and one clearly gains."""
    shares = [after(machine) / before(machine) for machine in machines(context)]
    return bool(shares) and max(shares) <= 1 and min(shares) <= clear_gain


def never_loses(context: Context, before: Time, after: Time) -> bool:
    """For a rewrite that only takes work away, where a small gain can be believed."""
    return bool(machines(context)) and all(after(machine) < before(machine) for machine in machines(context))


def total(context: Context, time: Time) -> float:
    """For choosing among rewrites that pay."""
    return sum(map(time, machines(context)))
