"""Runs a model to see what float16 does to its outputs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from onnxfit import limits
from onnxfit.changes.precision import widening
from onnxfit.graph import load
from onnxfit.rewrite.editor import Editor
from onnxfit.runtime.base import Allowance, Feeds, Outputs, RunError
from onnxfit.runtime.isolated import IsolatedSession
from onnxfit.runtime.staging import runnable
from onnxfit.shapes import infer


class Loss(NamedTuple):
    """The error of the output that has the largest."""

    error: float
    output: str


def copy_of(model: ir.Model) -> Editor:
    copy = load.load(model)
    infer.infer_model(copy)
    return Editor(copy)


def run(model: ir.Model, trials: Sequence[Feeds]) -> list[Outputs]:
    with runnable(model) as staged, IsolatedSession(staged) as session:
        return [session.run(feeds, Allowance(limits.GIVEN_DATA_SECONDS)) for feeds in trials]


def knows_opset(version: int) -> bool:
    """The onnx package may be newer than the runtime."""
    text = f'<ir_version: 7, opset_import: ["": {version}]> g(float[1] x) => (float[1] y) {{ y = Identity(x) }}'
    with IsolatedSession(onnx.parser.parse_model(text).SerializeToString()) as session:
        try:
            session.load()
        except RunError:
            return False
    return True


def loss(half_model: ir.Model, trials: Sequence[Feeds], expected: Sequence[Outputs]) -> Loss:
    """As on a device that stores every float16 tensor.

    ONNX Runtime's CPU provider computes most such ops in float32 and skips the roundings between them, which hides
    overflow. So a float32 copy is run, with each of those tensors rounded.
    """
    editor = copy_of(half_model)
    for value in widening.widen(editor):
        assert value.graph is not None
        uses = value.uses()
        stored = editor.after(value, value.graph).op("Cast", value, to=int(ir.DataType.FLOAT16))
        rounded = editor.op("Cast", stored, to=int(ir.DataType.FLOAT))
        for reader, index in uses:
            editor.set_input(reader, index, rounded)
    editor.finish()
    return worst(expected, run(editor.model, trials))


def worst(expected: Sequence[Outputs], results: Sequence[Outputs]) -> Loss:
    return max(Loss(error(want[name], got[name]), name) for want, got in zip(expected, results) for name in want)


def silent(results: Sequence[Outputs]) -> list[str]:
    """The outputs that were empty or all zero every time, as a detector's are on noise."""
    return [
        name
        for name, first in results[0].items()
        if isinstance(first, np.ndarray) and not any(result[name].any() for result in results)
    ]


def error(want: Any, got: Any) -> float:
    """The root mean square of the difference, over that of the original. For labels, the share that changed."""
    if isinstance(want, dict):
        return error(np.array(list(want.values())), np.array(list(got.values())))
    if isinstance(want, list):
        return max(map(error, want, got), default=0.0) if len(want) == len(got) else math.inf
    if not isinstance(want, np.ndarray) or not isinstance(got, np.ndarray):
        return 0.0 if want is got else math.inf
    if want.shape != got.shape:
        return math.inf
    if want.dtype.kind != "f" and want.dtype != np.uint8:
        return float(np.mean(want != got)) if want.size else 0.0
    finite = np.isfinite(want)
    gap = float(np.linalg.norm(got[finite].astype(np.float64) - want[finite]))
    size = float(np.linalg.norm(want[finite].astype(np.float64)))
    if gap == 0:
        return 0.0
    return gap / size if size and math.isfinite(gap) else math.inf
