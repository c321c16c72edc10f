"""Inputs to run a model on, made up from its signature and its graph."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxfit import limits
from onnxfit.graph import nodes, tensors, values
from onnxfit.quantities import format_bytes
from onnxfit.runtime import system
from onnxfit.runtime.base import Allowance, Feeds, Shapes
from onnxfit.targets import masks
from onnxfit.verifier import contents
from onnxfit.verifier.contents import Role, Spread, Style
from onnxfit.verifier.footprint import Estimator, Footprint
from onnxfit.verifier.sizes import Sizes, UndrawableError

__all__ = ["Draw", "Drawer", "Shapes", "TooLargeError", "UndrawableError", "check_memory", "feeds_for"]

# A run holds the original, and may hold the result and the noisy twin beside it.
_COPIES = 2
# In multiply-adds. Below this a run takes a few hundredths of a second.
_CHEAP_WORK = 3 * 10**8


class TooLargeError(UndrawableError):
    """The run would take more memory than it may."""


@dataclass(frozen=True)
class Draw:
    """`magnitude` is the bound of its floats; past 1, a model may overflow."""

    feeds: Feeds
    allowance: Allowance
    magnitude: float = 1.0
    is_cheap: bool = False


def feeds_for(model: ir.Model, shapes: Shapes | None = None, seed: int = 0) -> Feeds:
    """Valid inputs with these shapes, for a model with inferred shapes. Inputs that are left out get fitting ones.

    Nothing is run. Raises UndrawableError for an input that is no tensor of numbers, or is past the limit.
    """
    drawer = Drawer(model)
    return drawer.feeds(drawer.sizes.completed({} if shapes is None else shapes), Spread.SIGNED, seed)


def check_memory(footprint: Footprint) -> None:
    needed = _COPIES * footprint.bytes
    if (free := system.available_memory()) is not None and needed > free:
        raise TooLargeError(
            f"the original is too large to run here: it needs about {format_bytes(needed)}, "
            f"and {format_bytes(free)} is free"
        )


class Drawer:
    def __init__(self, model: ir.Model) -> None:
        graph = model.graph
        steering = contents.steering(graph)
        switches = masks.switches(graph)
        self._roles = {values.name(value): Role.of(value, steering, switches) for value in nodes.fed_inputs(graph)}
        floats = [role for role in self._roles.values() if role.kind.kind == "f"]
        self.is_steered = any(role.steers for role in floats)
        self.heeds_spread = not floats or not all(role.steers for role in floats)
        self.has_switches = any(role.is_switch for role in self._roles.values())
        self.sizes = Sizes(graph, steered=self.is_steered)
        self._defaults = {
            values.name(value): value.const_value
            for value in graph.inputs
            if value.const_value is not None and value.const_value.dtype.numpy().kind in "biuf"
        }

    def feeds(self, shapes: Shapes, spread: Spread, seed: int, setting: int = 0) -> Feeds:
        total = sum(math.prod(shapes[name]) * role.kind.itemsize for name, role in self._roles.items())
        if total > limits.MAX_DRAWN_BYTES:
            raise TooLargeError(f"its inputs are past the limit of {format_bytes(limits.MAX_DRAWN_BYTES)}")
        length = min((shape[-1] for shape in shapes.values() if len(shape) > 1), default=1)
        style = Style(np.random.default_rng(seed), spread, setting, length)
        return {name: contents.fill(role, shapes[name], style) for name, role in self._roles.items()}

    def draw(self, shapes: Shapes, spread: Spread, seed: int, setting: int, estimator: Estimator) -> Draw:
        footprint = estimator.footprint(shapes)
        check_memory(footprint)
        is_cheap = footprint.work <= _CHEAP_WORK and not self.is_steered
        return Draw(self.feeds(shapes, spread, seed, setting), footprint.allowance, spread.magnitude, is_cheap)

    def overrides(self) -> list[Feeds]:
        """Other values for the inputs that have a default. Integers go apart, since a model often refuses them."""
        rng = np.random.default_rng(0)
        moved = {name: contents.overridden(tensors.read(held), rng) for name, held in self._defaults.items()}
        by_kind = [
            {name: array for name, array in moved.items() if array.dtype.kind in kinds} for kinds in ("bf", "iu")
        ]
        return [feeds for feeds in by_kind if feeds]
