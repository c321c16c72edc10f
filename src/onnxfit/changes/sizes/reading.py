"""Holds the shapes that the user gave against the model's inputs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from onnxfit.changes import batch
from onnxfit.errors import UsageError, unknown_name
from onnxfit.graph import nodes, values
from onnxfit.graph.dims import Axis
from onnxfit.ops import ranks
from onnxfit.options.parsing import OpenShape


@dataclass
class Asked:
    """`lengths` are the new lengths or names of fixed axes. `pins` are for the dynamic axes, by input."""

    lengths: dict[Axis, int | str] = field(default_factory=dict)
    pins: dict[str, OpenShape] = field(default_factory=dict)


def read(model: ir.Model, shapes: Mapping[str, OpenShape], new_batch: int | str | None) -> Asked:
    inputs = {values.name(value): value for value in nodes.fed_inputs(model.graph)}
    asked = Asked()
    for given_name, shape in shapes.items():
        name = given_name or _only_fitting(inputs, shape)
        if name not in inputs:
            raise unknown_name("input", name, inputs)
        known = values.dims(inputs[name])
        if known is not None and len(known) != len(shape):
            raise UsageError(f"input '{name}' has rank {len(known)}, and --resize-input gives {len(shape)} lengths")
        fixed = {} if known is None else {axis: old for axis, old in enumerate(known) if isinstance(old, int)}
        asked.pins[name] = tuple(None if axis in fixed else new for axis, new in enumerate(shape))
        for axis, old in fixed.items():
            new = shape[axis]
            is_batch = axis == 0 and _starts_with_batch(model, old, len(shape))
            if new is None or new == old or (is_batch and new == new_batch):
                continue
            if is_batch:
                raise UsageError(f"axis 0 of input '{name}' is the batch; change it with --batch {new}")
            if new == 0:
                raise UsageError(f"axis {axis} of input '{name}' needs a length above 0, or a name to be dynamic")
            asked.lengths[Axis(name, axis)] = new
    return asked


def _starts_with_batch(model: ir.Model, length: int, rank: int) -> bool:
    """Below the rank of a batch of images, a first axis longer than 1 may be channels or time."""
    return rank > 1 and length == batch.first_length(model) and (length == 1 or rank >= ranks.PICTURE)


def _only_fitting(inputs: Mapping[str, ir.Value], shape: OpenShape) -> str:
    fitting = [name for name, value in inputs.items() if values.rank(value) == len(shape)] or list(inputs)
    if len(fitting) != 1:
        names = ", ".join(fitting)
        raise UsageError(f"say which input the size is for, as in --resize-input NAME=1,3,320,320 (inputs: {names})")
    return fitting[0]
