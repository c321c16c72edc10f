"""Gathers the facts that `inspect` shows."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

import onnx_ir as ir

from onnxfit import samples
from onnxfit.analysis import cost, memory, quantized
from onnxfit.errors import UnmetError, UnverifiableError
from onnxfit.graph import nodes, normalize, values
from onnxfit.graph.dims import STAND_IN_LENGTH
from onnxfit.graph.load import ModelSource
from onnxfit.layout import detection, remaining
from onnxfit.pipeline import measuring, placement, preparation, verification
from onnxfit.pipeline.request import Request
from onnxfit.qdq import quantization
from onnxfit.report import InspectReport, Profile, Tensor, Verification
from onnxfit.runtime import process
from onnxfit.samples import Samples
from onnxfit.targets.conditions import type_name
from onnxfit.verifier import draws, stock, verdicts
from onnxfit.verifier.reference import Inputs, reference


def inspect(source: ModelSource, request: Request) -> InspectReport:
    asked = request.options
    target = request.target
    warnings: list[str] = []
    model = preparation.prepare(source, asked.input_shape, notes=warnings)
    data = None if request.data is None else samples.for_model(request.data, model)
    graph = model.graph
    summary = cost.summarize(model)
    usage = memory.analyze(graph, target.groups)
    quantization_facts = quantized.analyze(graph, target.groups)
    if not summary.static:
        warnings.append(
            f"Some shapes are dynamic, so bytes and multiply-adds assume a batch of 1 and other lengths of "
            f"{STAND_IN_LENGTH}. Pin them with --input-shape."
        )
    if quantization_facts is not None and asked.run:
        compared = _stock_session(source, model, data)
        quantization_facts = replace(quantization_facts, stock_session_error=compared.worst_error)
        warnings += filter(None, [_stock_warning(compared, graph)])
    if asked.measure_memory:
        usage = replace(usage, measured=_measured(source, model, data))
    return InspectReport(
        opset=normalize.default_opset(model),
        producer=" ".join(filter(None, (model.producer_name, model.producer_version))),
        inputs=[_tensor(value, is_input=True) for value in graph.inputs],
        outputs=[_tensor(value, is_input=False) for value in graph.outputs],
        ops=dict(Counter(nodes.op(node).removeprefix(":") for node in nodes.walk(graph)).most_common()),
        summary=summary,
        transposes=remaining.transposes(preparation.context_for(model, target)),
        memory=usage,
        quantization=quantization_facts,
        placement=None
        if target.takes_everything
        else placement.predict(placement.as_loaded(source, asked.input_shape, target), target)[1],
        warnings=warnings,
        profile=_profile(source, model, data, asked.threads) if asked.profile else None,
    )


def _profile(source: ModelSource, model: ir.Model, data: Samples | None, threads: int) -> Profile:
    bench = measuring.bench_for(model, data, threads)
    with verification.as_given(source, model) as subject, measuring.explained_failure():
        return measuring.profile(bench, subject.runnable, bench.latency(subject.runnable, measuring.SECONDS))


def _tensor(value: ir.Value, is_input: bool) -> Tensor:
    found = detection.detect(value, is_input=is_input)
    known = values.dims(value)
    shape = None if value.shape is None else [d if isinstance(d, int) else d.value for d in value.shape]
    if shape is not None and known is not None and len(known) == len(shape):
        shape = [dim if isinstance(dim, int) else declared for dim, declared in zip(known, shape)]
    kind = type_name(values.dtype(value)) if isinstance(value.type, ir.TensorType | None) else str(value.type)
    return Tensor(values.name(value), kind, shape, found.layout, found.evidence)


def _stock_session(source: ModelSource, model: ir.Model, data: Samples | None) -> Verification:
    try:
        with verification.as_given(source, model) as subject, reference(subject, model, Inputs(data)) as held:
            return stock.against_graph(held, subject.runnable)
    except UnverifiableError as reason:
        return verdicts.unverifiable(reason)


def _stock_warning(compared: Verification, graph: ir.Graph) -> str | None:
    if compared.status == verdicts.UNVERIFIED:
        return f"A stock ONNX Runtime session was not compared with the graph as written: {compared.message}"
    if compared.status == verdicts.VERIFIED:
        return None
    signed = any(quantization.is_dq(n) and quantization.integer_type(n) is ir.DataType.INT8 for n in nodes.walk(graph))
    cure = " Run optimize with --target cpu, which keeps the int8 kernels from saturating."
    warning = f"A stock ONNX Runtime session disagrees with the graph as written: {compared.message}."
    return warning + cure if signed else warning


def _measured(source: ModelSource, model: ir.Model, data: Samples | None) -> int:
    if data is None and any(values.static_shape(value) is None for value in nodes.fed_inputs(model.graph)):
        raise UnmetError("measuring memory needs fixed input shapes; pass --input-shape or --data")
    try:
        feeds = draws.feeds_for(model) if data is None else data.largest()
    except draws.UndrawableError as error:
        raise UnmetError(f"cannot measure the model's memory, since {error}; pass --data") from error
    with verification.as_given(source, model) as subject:
        return process.measure(subject.runnable, feeds)
