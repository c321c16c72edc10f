"""The files that a call read. Nothing is written over them, and a result notices if its weights have changed."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import onnx_ir as ir

from onnxfit import files
from onnxfit.errors import ModelError, UsageError
from onnxfit.graph import load, storage
from onnxfit.graph.load import ModelSource

_MODEL = "the input model"
_MODEL_SUFFIXES = (".onnx", *load.TEXT_SUFFIXES)


@dataclass(frozen=True)
class Sources:
    """`files` says what each file is. `stamps` has the size and time of each data file, as it was read."""

    files: Mapping[Path, str] = field(default_factory=dict)
    stamps: Mapping[Path, tuple[int, int] | None] = field(default_factory=dict)

    @staticmethod
    def of(models: Iterable[ModelSource], profiles: Iterable[Path] = (), samples: Iterable[Path] = ()) -> Sources:
        roles = {path.resolve(): "the target's profile" for path in profiles}
        roles |= {path.resolve(): "data that the model is run on" for path in samples}
        weights: set[Path] = set()
        for model in models:
            if isinstance(model, str | os.PathLike):
                roles[Path(model).resolve()] = _MODEL
                weights |= data_files_of(Path(model))
            elif isinstance(model, ir.Model):
                weights |= storage.data_files(model)
        roles |= dict.fromkeys(weights, "the input model's weights")
        return Sources(roles, {path: _stamp(path) for path in weights})

    def is_model(self, path: Path) -> bool:
        return any(role == _MODEL and files.is_same(path, read) for read, role in self.files.items())

    def check_may_hold_result(self, path: Path) -> None:
        """A result replaces only a model, which may be the input. Any other file may be some model's weights."""
        files.check_writable(path, {read: role for read, role in self.files.items() if role != _MODEL})
        if path.suffix.lower() not in _MODEL_SUFFIXES and path.exists() and path.stat().st_size:
            try:
                load.load(path)
            except ModelError:
                raise UsageError(f"cannot write {path}: it exists, and is not a model; choose another name") from None

    def check_unchanged(self) -> None:
        """Large weights are read only when a result is saved."""
        for path, stamp in self.stamps.items():
            if _stamp(path) != stamp:
                raise ModelError(f"{path.name} was changed or removed since the model was read; optimize it again")


def data_files_of(path: Path) -> set[Path]:
    """The data files that a stored model refers to. A file that is no readable model has none."""
    try:
        return load.data_files(path)
    except (ModelError, OSError):
        return set()


def _stamp(path: Path) -> tuple[int, int] | None:
    if not path.exists():
        return None
    status = path.stat()
    return status.st_size, status.st_mtime_ns
