"""Runs a model to see what float16 does to its outputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxfit import observing
from onnxfit.changes.precision import widening
from onnxfit.runtime.base import Feeds, Outputs


class Loss(NamedTuple):
    """The error of the output that has the largest."""

    error: float
    output: str


def run(model: ir.Model, trials: Sequence[Feeds]) -> list[Outputs]:
    return list(observing.outputs(model, trials))


def loss(half_model: ir.Model, trials: Sequence[Feeds], expected: Sequence[Outputs]) -> Loss:
    return worst(expected, run(with_roundings(half_model), trials))


def with_roundings(half_model: ir.Model) -> ir.Model:
    """The model as a device runs it that stores every float16 tensor.

    ONNX Runtime's CPU provider computes most such ops in float32 and skips the roundings between them, which hides
    overflow. So a float32 copy is run, with each of those tensors rounded.
    """
    editor = observing.copy_of(half_model)
    for value in widening.widen(editor):
        assert value.graph is not None
        uses = value.uses()
        stored = editor.after(value, value.graph).op("Cast", value, to=int(ir.DataType.FLOAT16))
        rounded = editor.op("Cast", stored, to=int(ir.DataType.FLOAT))
        for reader, index in uses:
            editor.set_input(reader, index, rounded)
    editor.finish()
    return editor.model


def worst(expected: Sequence[Outputs], results: Sequence[Outputs]) -> Loss:
    pairs = zip(expected, results)
    return max(Loss(observing.deviation(want[name], got[name]).error, name) for want, got in pairs for name in want)


def silent(results: Sequence[Outputs]) -> list[str]:
    """The outputs that were empty or all zero every time, as a detector's are on noise."""
    return [
        name
        for name, first in results[0].items()
        if isinstance(first, np.ndarray) and not any(result[name].any() for result in results)
    ]
