"""The verbs. A model is a path, an `onnx.ModelProto` or an `onnx_ir.Model`, and is never changed.

Their keywords are the commands' flags, from the table in `onnxfit.options`.
"""

from __future__ import annotations

import inspect as introspection
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import onnx_ir as ir

from onnxfit import options
from onnxfit.api import running
from onnxfit.api.results import Outcome, Result
from onnxfit.api.sources import Sources
from onnxfit.graph.load import ModelSource
from onnxfit.options import Options, parsing
from onnxfit.pipeline import comparison, compiling, inspection, job, placement, plan, preparation
from onnxfit.pipeline.request import Request
from onnxfit.report import InspectReport, PartitionReport, RunReport, Verification
from onnxfit.targets import export as exporting

_Verb = TypeVar("_Verb", bound=Callable[..., Any])


def _with_keywords(verb: _Verb) -> _Verb:
    """Lists the verb's options in its signature, for `help` and for editors."""
    signature = introspection.signature(verb)
    *models, _ = signature.parameters.values()
    defaults = Options()
    keywords = [
        introspection.Parameter(name, introspection.Parameter.KEYWORD_ONLY, default=getattr(defaults, name))
        for name in options.keywords(verb.__name__)
    ]
    vars(verb)["__signature__"] = signature.replace(parameters=[*models, *keywords])
    return verb


def _sources(request: Request, *models: ModelSource) -> Sources:
    return Sources.of(models, request.profile_files, [] if request.data is None else request.data.files)


@_with_keywords
def optimize(model: ModelSource, **keywords: Any) -> Result:
    """Fits the model to the target, and checks that its outputs stay the same."""
    return _fitted(model, Request.of(options.parse("optimize", keywords)))


@_with_keywords
def split(model: ModelSource, **keywords: Any) -> Result:
    """Cuts the model's layers into one part for each share of the ratio."""
    return _fitted(model, Request.of(options.parse("split", keywords)))


def _fitted(model: ModelSource, request: Request) -> Result:
    sources = _sources(request, model)
    return Result(*job.run(model, request, plan.steps(request)), sources)


@_with_keywords
def inspect(model: ModelSource, **keywords: Any) -> Outcome[InspectReport]:
    """Describes the model. A quantized one is also run, to compare a stock session with the graph as written."""
    request = Request.of(options.parse("inspect", keywords))
    return Outcome(inspection.inspect(model, request), _sources(request, model))


@_with_keywords
def verify(a: ModelSource, b: ModelSource, **keywords: Any) -> Outcome[Verification]:
    """Runs both models on the same inputs. `report.status` says whether their outputs agree."""
    request = Request.of(options.parse("verify", keywords))
    return Outcome(comparison.compare(a, b, request), _sources(request, a, b))


@_with_keywords
def partition(model: ModelSource, **keywords: Any) -> Outcome[PartitionReport]:
    """Predicts what the target takes of the model, with no repair made."""
    asked = options.parse("partition", keywords)
    request = Request.of(asked)
    sources = _sources(request, model)
    loaded = placement.as_loaded(model, asked.input_shape, request.target)
    placed, report = placement.predict(loaded, request.target)
    report = compiling.checked(loaded, request.target, placed, report, asked)
    if asked.export is not None:
        report = replace(report, exported=exporting.export(loaded, placed, Path(asked.export), sources.files))
    return Outcome(report, sources)


@_with_keywords
def run(folder: str | Path, **keywords: Any) -> Outcome[RunReport]:
    """Runs what `partition` exported on `data`, and times it. To get the outputs in memory, use `Runner`."""
    return running.run(Path(folder), options.parse("run", keywords))


def load(model: ModelSource, *, input_shape: Any = None) -> ir.Model:
    """A checked, sorted copy with its shapes inferred, as selectors and passes of your own expect it."""
    return preparation.prepare(model, {} if input_shape is None else parsing.open_shapes(input_shape))
