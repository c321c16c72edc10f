"""What the verbs return."""

from __future__ import annotations

import hashlib
import json
import os
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Generic, TypeVar

import onnx
import onnx_ir as ir
from google.protobuf.message import Message

from onnxfit import files
from onnxfit.errors import UsageError
from onnxfit.graph import load, save
from onnxfit.report import OptimizeReport, Report

_ReportT = TypeVar("_ReportT", bound=Report)


@dataclass(frozen=True)
class Outcome(Generic[_ReportT]):
    """From the verbs that only look at models."""

    report: _ReportT

    def __bool__(self) -> bool:
        """For `verify`, whether the models were verified to agree. Otherwise true."""
        return bool(self.report)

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
    _inputs_file: Path | None = field(default=None, repr=False)

    @property
    def model(self) -> onnx.ModelProto:
        """With all its weights in memory. If you edit it, `save` writes your version."""
        return self._handed_out.proto

    @cached_property
    def _handed_out(self) -> _HandedOut:
        proto = save.to_proto(self.ir_model)
        return _HandedOut(proto, _digest(proto))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Whole or not at all. Weights that came from external data go to `<name>.data` beside it."""
        target = Path(path).resolve()
        if target in self._data_files:
            raise UsageError(f"cannot write {path}: it holds the input model's weights")
        if target == self._inputs_file:
            raise UsageError(f"cannot write {path}: it holds the data that the model was verified on")
        spare = frozenset() if target == self._source else self._data_files
        if self._inputs_file is not None:
            spare |= {self._inputs_file}
        is_edited = "_handed_out" in vars(self) and _digest(self.model) != self._handed_out.digest
        save.save(load.load(self.model) if is_edited else self.ir_model, Path(path), spare)


@dataclass(frozen=True)
class _HandedOut:
    """`digest` is of the proto as the caller got it."""

    proto: onnx.ModelProto
    digest: bytes


def _digest(proto: onnx.ModelProto) -> bytes:
    """Field by field, since protobuf cannot serialize more than 2 GiB at once."""
    digest = hashlib.sha256()
    for message in (proto, proto.graph):
        for described, content in message.ListFields():
            if described.name != "graph":
                digest.update(described.name.encode())
                for item in [content] if isinstance(content, str | int) else content:
                    digest.update(item.SerializeToString() if isinstance(item, Message) else repr(item).encode())
    return digest.digest()
