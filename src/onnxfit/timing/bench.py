"""Runs models against each other, and says whether a difference is more than noise."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from onnxfit import limits
from onnxfit.report import TimingSetting
from onnxfit.runtime import child
from onnxfit.runtime.base import Allowance, Feeds, Runnable

# Two sessions of one model differ by about this much, run after run, from where their memory lies.
LEAST_GAIN = 0.03
# The median's interval reaches this many standard errors to each side. With 5 rounds, all 5 have to agree.
_CONFIDENCE = 2.5
_ROUNDS = range(5, 2000)


class Interval(NamedTuple):
    low: float
    high: float


@dataclass(frozen=True)
class Race:
    """The seconds of two models' runs, in pairs that ran back to back."""

    first: Sequence[float]
    second: Sequence[float]

    @property
    def _ratios(self) -> list[float]:
        return sorted(b / a for a, b in zip(self.first, self.second, strict=True))

    @property
    def ratio(self) -> float:
        """The second's time over the first's."""
        return statistics.median(self._ratios)

    @property
    def interval(self) -> Interval:
        """Where the true ratio lies, by the sign test, which assumes nothing about the noise."""
        ratios = self._ratios
        outside = max(0, math.floor((len(ratios) - _CONFIDENCE * math.sqrt(len(ratios))) / 2))
        return Interval(ratios[outside], ratios[-1 - outside])

    @property
    def second_wins(self) -> bool:
        return self.interval.high < 1 - LEAST_GAIN


@dataclass(frozen=True)
class Bench:
    """Its methods raise RunError if a model does not run on the feeds, or not in time."""

    feeds: Feeds
    setting: TimingSetting

    def race(self, first: Runnable, second: Runnable, seconds: float, limit: float = limits.MEASURE_SECONDS) -> Race:
        """Runs for about `seconds`, and is ended after `limit`."""
        return Race(*self.times([first, second], seconds, _ROUNDS, limit))

    def latency(self, model: Runnable, seconds: float) -> float:
        (times,) = self.times([model], seconds, _ROUNDS, limits.MEASURE_SECONDS)
        return statistics.median(times)

    def times(self, models: Sequence[Runnable], seconds: float, rounds: range, limit: float) -> list[list[float]]:
        """The seconds of each model's runs. They take turns for about `seconds`, as often as `rounds` allows."""
        return list(self._call("race", models, limit, seconds, rounds))

    def trace(self, model: Runnable, seconds: float) -> list[dict[str, Any]]:
        return list(self._call("trace", model, limits.MEASURE_SECONDS, seconds))

    def _call(self, function: str, models: object, limit: float, *more: object) -> Any:
        arguments = (models, dict(self.feeds), self.setting.threads, *more)
        return child.shared().call(f"onnxfit.runtime.stopwatch:{function}", *arguments, allowance=Allowance(limit))
