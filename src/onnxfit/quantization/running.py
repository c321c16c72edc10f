"""Runs the model that is being quantized, in whatever state its edits have left it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import onnx_ir as ir

from onnxfit import observing
from onnxfit.graph import save
from onnxfit.rewrite.editor import Editor
from onnxfit.runtime.base import Feeds, Outputs

# A stock session copies every weight into its kernels' order. One that runs the graph as written only maps them.
_MOST_COPIED_BYTES = 1 << 30


class Running:
    """The weights are written into `folder` once. Only one iteration may be under way at a time."""

    def __init__(self, model: ir.Model, folder: Path) -> None:
        self.folder = folder
        self.weight_bytes = save.weight_bytes(model)
        self._model = model
        self._variants = save.Variants(model, folder)
        self._stock = self.weight_bytes <= _MOST_COPIED_BYTES

    def outputs(self, samples: Iterable[Feeds], *, fused: bool) -> Iterator[Outputs]:
        """`fused` asks for the CPU's own integer kernels."""
        return observing.outputs(self._model, samples, stock=fused and self._stock, variants=self._variants)

    def tensors(
        self, names: Sequence[str], samples: Iterable[Feeds], *summary: Callable[[Editor, ir.Value], ir.Value]
    ) -> Iterator[Outputs]:
        """As `observing.tensors`."""
        return observing.tensors(self._model, names, samples, *summary, stock=self._stock, variants=self._variants)
