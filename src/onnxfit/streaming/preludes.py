"""Computes the frames that come before the first call.

Padding in front of a signal is there before any input, and so is whatever is computed from it alone. Such a tensor has
a negative delay, and its first frames, its prelude, are constants.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxfit import observing
from onnxfit.graph import nodes, values
from onnxfit.graph.tensors import Array
from onnxfit.streaming.planning import Plan


def computed(model: ir.Model, plan: Plan) -> dict[ir.Value, Array]:
    """Those that are read, from a run of the original on silence. Raises RunError."""
    signals = plan.facts.signals
    read = dict.fromkeys(read.value for read in plan.reads if signals[read.value].delay < 0)
    if not read:
        return {}
    enough = max(plan.shortest, *(signals[value].length.first_with(-signals[value].delay) for value in read))
    shapes = plan.input_shapes(next(plan.lengths_taken(enough), enough))
    given = nodes.fed_inputs(model.graph)
    feeds = {values.name(v): np.zeros(shapes[values.name(v)], v.dtype.numpy()) for v in given if v.dtype}
    (found,) = observing.tensors(model, list(map(values.name, read)), [feeds])
    return {v: found[values.name(v)].take(range(-signals[v].delay), signals[v].axis) for v in read}
