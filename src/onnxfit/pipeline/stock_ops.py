"""Asks ONNX Runtime what it makes of a model, where that depends on its own shape inference."""

from __future__ import annotations

import tempfile
from pathlib import Path

import onnx_ir as ir

from onnxfit.graph import load, nodes
from onnxfit.graph.load import ModelSource
from onnxfit.pipeline import verification
from onnxfit.runtime import isolated
from onnxfit.runtime.base import RunError


def of(source: ModelSource) -> frozenset[str] | None:
    """The ops that a stock session runs, or None if it does not load the model."""
    with tempfile.TemporaryDirectory(prefix="onnxfit-") as folder:
        path = Path(folder, "model.onnx")
        try:
            with verification.as_given(source, load.load(source)) as subject:
                isolated.write_as_run(subject.runnable, path)
        except RunError:
            return None
        return frozenset(node.op_type for node in nodes.walk(ir.load(path).graph))
