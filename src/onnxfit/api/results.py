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
from onnxfit.api.sources import Sources, data_files_of
from onnxfit.errors import UnmetError
from onnxfit.graph import load, saturation, save
from onnxfit.report import InspectReport, OptimizeReport, Report
from onnxfit.runtime.base import RunError
from onnxfit.runtime.isolated import IsolatedSession
from onnxfit.runtime.staging import runnable

_ReportT = TypeVar("_ReportT", bound=Report)


@dataclass(frozen=True)
class Outcome(Generic[_ReportT]):
    """From the verbs that only look at models."""

    report: _ReportT
    sources: Sources = field(default_factory=Sources, repr=False)

    def __bool__(self) -> bool:
        """For `verify`, whether the models were verified to agree. Otherwise true."""
        return bool(self.report)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the report as JSON."""
        files.check_writable(Path(path), self.sources.files)
        files.write_text(Path(path), json.dumps(self.report.to_dict(), indent=2) + "\n")

    def save_page(self: Outcome[InspectReport], path: str | os.PathLike[str], title: str = "Model") -> None:
        """Writes what `inspect` found as a web page."""
        _save_page(Path(path), self.report, title, self.sources)


@dataclass(frozen=True)
class Result:
    """From the verbs that make a new model."""

    _fitted: ir.Model = field(repr=False)
    report: OptimizeReport
    sources: Sources = field(default_factory=Sources, repr=False)

    @cached_property
    def ir_model(self) -> ir.Model:
        """As its file holds it, with large weights left on disk."""
        return saturation.wrapped(self._fitted)

    @property
    def model(self) -> onnx.ModelProto:
        """With all its weights in memory. If you edit it, `save` writes your version."""
        return self._handed_out.proto

    @cached_property
    def _handed_out(self) -> _HandedOut:
        self.sources.check_unchanged()
        proto = save.to_proto(self._fitted)
        return _HandedOut(proto, _digest(proto))

    def save(self, path: str | os.PathLike[str]) -> list[Path]:
        """Writes the model whole or not at all. Weights that came from a data file go to a new one beside it.

        Returns the data files that only a model which was replaced may have needed. None is changed or deleted.
        """
        self.check_destination(path)
        model = self._as_edited()
        if not self.report.verification and self.sources.is_model(Path(path)):
            _check_still_loads(Path(path), model)
        replaced = data_files_of(Path(path))
        return sorted(replaced.difference(save.save(model, Path(path))))

    def save_page(self, path: str | os.PathLike[str], title: str = "Model") -> None:
        """Writes the report as a web page."""
        _save_page(Path(path), self.report, title, self.sources)

    def check_destination(self, path: str | os.PathLike[str]) -> None:
        """Raises UsageError for a file that must not be replaced by a model."""
        self.sources.check_may_hold_result(Path(path))

    def _as_edited(self) -> ir.Model:
        if "_handed_out" in vars(self) and _digest(self.model) != self._handed_out.digest:
            return load.load(self.model)
        self.sources.check_unchanged()
        return self._fitted


def _save_page(path: Path, report: OptimizeReport | InspectReport, title: str, sources: Sources) -> None:
    from onnxfit.render import html  # jinja2 takes a while to import

    files.check_is_page(path)
    files.check_writable(path, sources.files)
    files.write_text(path, html.page(report, title))


def _check_still_loads(original: Path, result: ir.Model) -> None:
    """The only copy of a model that works is not given up for one that does not."""
    if (failure := _failure_to_load(result)) is not None and _failure_to_load(load.load(original)) is None:
        raise UnmetError(
            f"{original} was not replaced: ONNX Runtime loads it, but not the result ({failure}). "
            "Write the result to another file"
        )


def _failure_to_load(model: ir.Model) -> RunError | None:
    with runnable(model) as staged, IsolatedSession(staged) as session:
        try:
            session.load()
        except RunError as error:
            return error
    return None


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
