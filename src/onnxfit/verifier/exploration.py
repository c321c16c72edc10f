"""Finds inputs that the original takes, and that reach as much of its behaviour as a few runs can."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import onnx_ir as ir

from onnxfit.runtime.base import OutOfTimeError, RunError, Shapes
from onnxfit.verifier.baseline import Trial
from onnxfit.verifier.contents import Spread
from onnxfit.verifier.draws import Draw, Drawer, TooLargeError
from onnxfit.verifier.footprint import Estimator
from onnxfit.verifier.sizes import Sizing

# A guessed size may cost this many times the first guess, or _GUESSED_BYTES, before it is passed over.
_GROWTH = 4
_GUESSED_BYTES = 1 << 30
_SMALL_BATCH = 2
_ODD_BATCH = 5


@dataclass
class Exploration:
    """`problem` is why the first input failed. `missed` names the required shapes that could not be run."""

    trials: list[Trial] = field(default_factory=list)
    problem: str = ""
    missed: list[str] = field(default_factory=list)


def explore(model: ir.Model, run: Callable[[Draw], Trial], required: Sequence[Shapes], *, vary: bool) -> Exploration:
    """Without `vary`, only the required shapes are run. Raises UndrawableError if no input can be made."""
    explorer = _Explorer(model, run)
    if vary:
        explorer.vary()
    for shapes in required:
        explorer.require(shapes)
    return explorer.found


class _Recipe(NamedTuple):
    shapes: Shapes
    spread: Spread


class _Explorer:
    def __init__(self, model: ir.Model, run: Callable[[Draw], Trial]) -> None:
        self.found = Exploration()
        self._run = run
        self._drawer = Drawer(model)
        self._sizes = self._drawer.sizes
        self._estimator = Estimator(model)
        first = self._estimator.footprint(self._sizes.shapes(next(self._sizes.guesses())))
        self._most_bytes = max(_GUESSED_BYTES, _GROWTH * first.bytes)
        self._tried: list[_Recipe] = []
        self._seeds = itertools.count()
        self._good_setting = 0
        self._has_hung = False

    def vary(self) -> None:
        if (base := self._first_fit()) is None:
            return
        sizes = self._sizes
        for sizing, spread in self._variations(base):
            if not self._try(sizes.shapes(sizing), spread):
                self._try(sizes.shapes(base), spread)
        for sizing in sizes.edges(base):
            if all(sizes.shapes(sizing) != tried.shapes for tried in self._tried):
                self._try(sizes.shapes(sizing), Spread.SIGNED)
        first = self.found.trials[0].draw
        for overrides in self._drawer.overrides():
            self._keep(replace(first, feeds={**first.feeds, **overrides}))

    def require(self, given: Shapes) -> None:
        spelled = " ".join(f"{name}={','.join(map(str, shape))}" for name, shape in given.items())
        try:
            shapes = self._sizes.completed(given)
            draw = self._drawer.draw(shapes, Spread.SIGNED, next(self._seeds), self._good_setting, self._estimator)
            self.found.trials.append(self._run(draw))
        except (TooLargeError, RunError) as error:
            self.found.missed.append(f"the input shape {spelled} ({error})")

    def _first_fit(self) -> Sizing | None:
        for sizing in self._sizes.guesses():
            shapes = self._sizes.shapes(sizing)
            if self._try(shapes, Spread.SIGNED) or self._try(shapes, Spread.UNIT):
                return sizing
        return None

    def _variations(self, base: Sizing) -> Iterator[tuple[Sizing, Spread]]:
        yield self._sizes.with_batch(base, _SMALL_BATCH), Spread.UNIT
        yield self._sizes.uneven(base), Spread.SIGNED
        if self._drawer.heeds_spread:
            yield base, Spread.WIDE
        if self.found.trials[0].draw.is_cheap:
            yield self._sizes.with_batch(base, _ODD_BATCH), Spread.HIGH
            yield base, Spread.LOW
            yield base, Spread.TINY

    def _try(self, shapes: Shapes, spread: Spread) -> bool:
        """Switches take their settings in turn, and fall back on one that the model is known to take."""
        if _Recipe(shapes, spread) in self._tried:
            return False
        self._tried.append(_Recipe(shapes, spread))
        if self._estimator.footprint(shapes).bytes > self._most_bytes:
            return False
        turn = len(self.found.trials)
        settings = [turn, self._good_setting if turn else 1] if self._drawer.has_switches else [0]
        for setting in dict.fromkeys(settings):
            try:
                draw = self._drawer.draw(shapes, spread, next(self._seeds), setting, self._estimator)
            except TooLargeError:
                if len(self._tried) == 1:
                    raise
                return False
            if self._keep(draw):
                self._good_setting = self._good_setting if turn else setting
                return True
        return False

    def _keep(self, draw: Draw) -> bool:
        if self._has_hung:  # the next input would likely cost the whole limit again
            return False
        try:
            self.found.trials.append(self._run(draw))
        except RunError as error:
            self.found.problem = self.found.problem or str(error)
            self._has_hung = isinstance(error, OutOfTimeError)
            return False
        return True
