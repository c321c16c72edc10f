"""What `optimize`, `verify` and `inspect` share in handing models to the verifier."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path

import onnx
import onnx_ir as ir

from onnxfit import limits
from onnxfit.graph import load, nodes, saturation, save
from onnxfit.graph.load import ModelSource
from onnxfit.quantities import some
from onnxfit.report import Verification
from onnxfit.runtime.staging import runnable
from onnxfit.verifier.reference import Subject, UnverifiableError
from onnxfit.verifier.verdicts import DIFFERS, SKIPPED, UNVERIFIED, VERIFIED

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


def as_reference(source: ModelSource, loaded: ir.Model, result: ir.Model) -> AbstractContextManager[Subject]:
    """The original, to judge `result` by. A guarded result is held to exact arithmetic, not to this CPU's."""
    if saturation.is_guarded(result) and any(map(saturation.saturates_as_written, nodes.walk(loaded.graph))):
        loaded.metadata_props.update(saturation.MARK)
        return as_saved(loaded)
    return as_given(source, loaded)


@contextmanager
def as_saved(model: ir.Model) -> Iterator[Subject]:
    with runnable(model) as staged:
        yield Subject(model, staged)


def unverifiable(reason: UnverifiableError) -> Verification:
    return Verification(UNVERIFIED, str(reason), unchecked=["the whole model"])


def about(subject: str, found: Verification) -> Verification:
    """`subject` is such as 'the result is'."""
    if found.status != UNVERIFIED:
        return found
    return replace(found, message=f"{subject} unverified{' in part' * bool(found.runs)}: {found.message}")


def with_gaps(found: Verification, gaps: list[str]) -> Verification:
    """For what a change that was asked for has no evidence of."""
    gaps = [gap for gap in gaps if gap not in found.unchecked]
    if not gaps or found.status in (SKIPPED, DIFFERS):
        return found
    opening = "the result is unverified in part: " if found.status == VERIFIED else ""
    message = f"{opening}{found.message.rstrip('.')}. Not checked: {some(gaps)}"
    return replace(found, status=UNVERIFIED, message=message, unchecked=[*gaps, *found.unchecked])
