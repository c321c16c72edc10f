"""What the verbs return."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Generic, TypeVar

import onnx
import onnx_ir as ir

from onnxfit import files
from onnxfit.errors import UsageError
from onnxfit.graph import save
from onnxfit.report import OptimizeReport, Report

_ReportT = TypeVar("_ReportT", bound=Report)


@dataclass(frozen=True)
class Outcome(Generic[_ReportT]):
    """From the verbs that only look at models."""

    report: _ReportT

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the report as JSON."""
        files.write_text(Path(path), json.dumps(self.report.to_dict(), indent=2) + "\n")


@dataclass(frozen=True)
class Result:
    """From the verbs that make a new model. `ir_model` keeps large weights on disk."""

    ir_model: ir.Model = field(repr=False)
    report: OptimizeReport
    _source: Path | None = field(default=None, repr=False)
    _data_files: frozenset[Path] = field(default=frozenset(), repr=False)

    @cached_property
    def model(self) -> onnx.ModelProto:
        """With all its weights in memory."""
        return save.to_proto(self.ir_model)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Whole or not at all. Weights that came from external data go to `<name>.data` beside it."""
        target = Path(path).resolve()
        if target in self._data_files:
            raise UsageError(f"cannot write {path}: it holds the input model's weights")
        save.save(self.ir_model, target, frozenset() if target == self._source else self._data_files)
