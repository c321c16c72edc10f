"""The five verbs. Each takes a path, an `onnx.ModelProto` or an `onnx_ir.Model`, and never changes it.

The options are the command's flags; docs/python-api.md lists the forms that each may take.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnxfit.api import arguments, changes
from onnxfit.api.arguments import Data, Layouts, Names, Numbers, Shapes
from onnxfit.api.changes import OpenShapes
from onnxfit.api.results import Outcome, Result
from onnxfit.api.sources import Sources
from onnxfit.changes.request import Changes
from onnxfit.errors import UsageError
from onnxfit.graph.load import ModelSource
from onnxfit.layout import frames, interface
from onnxfit.pipeline import changing, comparison, inspection, placement, preparation, schedule, splitters, tuning
from onnxfit.pipeline.preparation import Signature
from onnxfit.pipeline.rewriting import Job
from onnxfit.registry import Registry
from onnxfit.report import InspectReport, PartitionReport, Verification
from onnxfit.targets import export as exporting
from onnxfit.targets.loading import load_target
from onnxfit.verifier.reference import Options

TargetName = str | os.PathLike[str]


def optimize(
    model: ModelSource,
    *,
    target: TargetName = "generic",
    input_shape: OpenShapes = None,
    outputs: Names = (),
    keep_initializer_inputs: bool = False,
    input_layout: Layouts = None,
    output_layout: Layouts = None,
    current_layout: Layouts = None,
    input_type: str | None = None,
    mean: Numbers = None,
    std: Numbers = None,
    bgr: bool = False,
    memory_budget: int | str | None = None,
    max_extra_work: float | str | None = None,
    only: Names | None = None,
    skip: Names = (),
    enable: Names = (),
    options: Mapping[str, Mapping[str, Any]] | None = None,
    registry: Registry | None = None,
    data: Data = None,
    verify: bool = True,
    progress: Callable[[str], None] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    tune: bool = False,
    tune_seconds: float | None = None,
    profile: bool = False,
    threads: int | None = None,
    batch: int | str | None = None,
    resize_input: OpenShapes = None,
    dim: Mapping[str, int | str] | None = None,
    inputs: Names = (),
    opset: int | str | None = None,
    precision: str | None = None,
    max_error: float | str | None = None,
    input_format: str | None = None,
    output_type: str | None = None,
    output_range: Numbers = None,
    output_format: str | None = None,
    max_shape: Shapes = None,
    no_loops: bool = False,
) -> Result:
    """Fits the model to the target and checks that its outputs stay the same."""
    registry = registry or Registry()
    profiles: list[Path] = []
    device = registry.extend(load_target(target, profiles))
    read = Sources.of([model], profiles, _paths(data))
    chosen = None if only is None else arguments.names(only)
    left_out = arguments.names(skip)
    added = arguments.names(enable)
    optimizers = schedule.choose(registry, device, chosen, left_out, added, options)
    frame = frames.parse(input_format)
    request = interface.Interface(
        input_layout=arguments.layouts(input_layout),
        output_layout=arguments.layouts(output_layout),
        current_layout=arguments.layouts(current_layout),
        uint8=ir.DataType.UINT8 in changes.element_types(input_type, "input") or frame in frames.PLANAR,
        mean=arguments.numbers(mean),
        std=arguments.numbers(std),
        bgr=bgr,
        frame=frame,
    )
    kind = changes.precision(precision)
    asked = Changes(
        inputs=tuple(arguments.names(inputs)),
        dims=changes.dims(dim),
        batch=changes.batch(batch),
        sizes=changes.open_shapes(resize_input),
        opset=changes.opset(opset),
        precision=kind,
        max_error=changes.max_error(max_error, kind),
        ends=changes.ends(input_type, output_type, arguments.numbers(output_range), output_format),
    )
    signature = Signature(changes.open_shapes(input_shape), arguments.names(outputs), keep_initializer_inputs)
    skipped = set(map(registry.resolve, left_out))
    largest = arguments.shapes(max_shape)
    budget = splitters.parse_budget(memory_budget, max_extra_work, device, largest, loops=not no_loops, skipped=skipped)
    job = Job(
        model,
        signature,
        device,
        optimizers,
        request,
        budget,
        verify,
        arguments.data(data),
        bounds=arguments.bounds(rtol, atol),
    )
    if tune and not device.takes_everything:
        raise UsageError(f"--tune times ONNX Runtime's CPU provider, which says nothing about {device.name}")
    seconds = arguments.tune_seconds(tune_seconds, tune=tune)
    if (count := arguments.threads(threads, is_timed=tune or profile)) is None:
        return _run(job, asked, progress, read)
    named = (*(() if chosen is None else chosen), *left_out, *added)
    fixed = frozenset(map(registry.resolve, (*named, *(() if options is None else options))))
    spare = tuning.spare_passes(registry) if chosen is None else []
    return _run(job, asked, progress, read, tuning.Request(count, seconds, fixed, spare))


def split(
    model: ModelSource,
    *,
    ratio: Numbers,
    axis: str = "h",
    devices: Names = (),
    input_shape: Shapes = None,
    data: Data = None,
    verify: bool = True,
    progress: Callable[[str], None] | None = None,
) -> Result:
    """Cuts the model's convolution regions into one part for each share of the ratio."""
    profile = load_target("generic")
    request = splitters.parse_ratio(arguments.numbers(ratio, ":,"), axis, arguments.names(devices))
    signature = Signature(arguments.shapes(input_shape))
    optimizers = schedule.choose(Registry(), profile)
    job = Job(model, signature, profile, optimizers, split=request, verify=verify, data=arguments.data(data))
    return _run(job, Changes(), progress, Sources.of([model], samples=_paths(data)))


def _run(
    job: Job,
    asked: Changes,
    progress: Callable[[str], None] | None,
    read: Sources,
    timing: tuning.Request | None = None,
) -> Result:
    attempt, report = changing.run(job if progress is None else replace(job, progress=progress), asked, timing)
    return Result(attempt.model, report, read)


def _paths(data: Data) -> list[Path]:
    return [Path(data)] if isinstance(data, str | os.PathLike) else []


def inspect(
    model: ModelSource,
    *,
    target: TargetName = "generic",
    input_shape: Shapes = None,
    data: Data = None,
    run: bool = True,
    measure_memory: bool = False,
    profile: bool = False,
    threads: int | None = None,
) -> Outcome[InspectReport]:
    """Describes the model. A quantized one is also run, to compare a stock session with the graph as written."""
    signature = Signature(arguments.shapes(input_shape))
    feeds = arguments.data(data)
    count = arguments.threads(threads, is_timed=profile)
    profiles: list[Path] = []
    device = load_target(target, profiles)
    return Outcome(
        inspection.inspect(model, signature, device, feeds, run=run, measure=measure_memory, profile_threads=count),
        Sources.of([model], profiles, _paths(data)),
    )


def verify(
    a: ModelSource,
    b: ModelSource,
    *,
    data: Data = None,
    input_shape: Shapes = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> Outcome[Verification]:
    """Runs both models on the same inputs. `report.status` says whether their outputs agree."""
    options = Options(arguments.data(data), bounds=arguments.bounds(rtol, atol))
    return Outcome(
        comparison.compare(a, b, Signature(arguments.shapes(input_shape)), options),
        Sources.of([a, b], samples=_paths(data)),
    )


def partition(
    model: ModelSource,
    *,
    target: TargetName = "generic",
    input_shape: Shapes = None,
    export: str | os.PathLike[str] | None = None,
    check: bool = False,
    compiler_python: str | os.PathLike[str] | None = None,
) -> Outcome[PartitionReport]:
    """Predicts what the target takes of the model, with no repair made.

    `compiler_python` is the Python that has the target's compiler, if that cannot be ours. It implies `check`.
    """
    profiles: list[Path] = []
    profile = load_target(target, profiles)
    read = Sources.of([model], profiles)
    loaded = placement.as_loaded(model, arguments.shapes(input_shape), profile)
    placed, report = placement.predict(loaded, profile)
    if check or compiler_python is not None:
        python = None if compiler_python is None else Path(compiler_python)
        report = placement.checked(loaded, profile, placed, report, python)
    if export is not None:
        report = replace(report, exported=exporting.export(loaded, placed, Path(export), read.files))
    return Outcome(report, read)


def load(model: ModelSource, *, input_shape: Shapes = None) -> ir.Model:
    """A checked, sorted copy with its shapes inferred, as selectors and passes of your own expect it."""
    return preparation.prepare(model, Signature(arguments.shapes(input_shape)))
