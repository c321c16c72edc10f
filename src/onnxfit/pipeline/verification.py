"""What `optimize`, `verify` and `inspect` share in handing models to the verifier."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import onnx
import onnx_ir as ir

from onnxfit import limits, relations
from onnxfit.camera import adapters
from onnxfit.graph import load, nodes, saturation, save
from onnxfit.graph.load import ModelSource
from onnxfit.relations import Relation
from onnxfit.rewrite.editor import Editor
from onnxfit.runtime.staging import runnable
from onnxfit.verifier.reference import Subject

_UNREADABLE_SUFFIXES = (*load.TEXT_SUFFIXES, ".ort")


@contextmanager
def as_given(source: ModelSource, loaded: ir.Model) -> Iterator[Subject]:
    """The user's own bytes where the runtime can read them, so that loading and saving are checked too."""
    if isinstance(source, str | os.PathLike) and Path(source).suffix.lower() not in _UNREADABLE_SUFFIXES:
        yield Subject(loaded, Path(source).absolute())  # the child may have started in another folder
    elif isinstance(source, onnx.ModelProto) and save.weight_bytes(loaded) < limits.MAX_PROTOBUF_BYTES // 2:
        yield Subject(loaded, source.SerializeToString())
    else:
        with as_saved(loaded) as subject:
            yield subject


def as_original(
    source: ModelSource, loaded: ir.Model, relation: Relation, result: ir.Model
) -> AbstractContextManager[Subject]:
    """The original, to judge `result` by. A guarded result is held to exact arithmetic, not to this CPU's."""
    if saturation.is_guarded(result) and any(map(saturation.saturates_as_written, nodes.walk(loaded.graph))):
        Editor(loaded).tag(loaded, saturation.MARK)
        return as_saved(loaded)
    return as_saved(loaded) if relation.edits_original else as_given(source, loaded)


@contextmanager
def as_saved(model: ir.Model) -> Iterator[Subject]:
    with runnable(model) as staged:
        yield Subject(model, staged)


def front(relation: Relation, old: ir.Model, new: ir.Model) -> ir.Model:
    """The model that inputs are made for. It is the old one where possible, since the new one has to take all those."""
    return new if (relation.changes_inputs or relation.converted) and not relation.draws_for_old else old


def recorded_changes(metadata: Mapping[str, str]) -> list[Relation]:
    """A model that was written before relations were stored has a record of its interface alone."""
    changes = relations.recorded(metadata)
    return list(adapters.recorded(metadata)) if changes is None else changes
