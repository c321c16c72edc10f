"""One pass of the whole pipeline over a fresh copy of the model."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from onnxfit.analysis import cost, memory
from onnxfit.graph.load import ModelSource
from onnxfit.layout import interface
from onnxfit.pipeline import advice, planned_size, preparation, splitters, stock_ops
from onnxfit.pipeline.preparation import Signature
from onnxfit.report import Memory, Summary
from onnxfit.rewrite.driver import Driver, EditLimitError
from onnxfit.rewrite.optimizer import Optimizer
from onnxfit.runtime.base import Feeds
from onnxfit.shapes import declare
from onnxfit.splitting.budget import Budget
from onnxfit.splitting.ratio import Ratio
from onnxfit.targets.target import Target
from onnxfit.verifier.draws import Shapes
from onnxfit.verifier.precision import Bounds


@dataclass(frozen=True)
class Job:
    source: ModelSource
    signature: Signature
    target: Target
    optimizers: Sequence[Optimizer]
    interface: interface.Interface = field(default_factory=interface.Interface)
    split: Budget | Ratio | None = None
    verify: bool = True
    data: Feeds | None = None
    progress: Callable[[str], None] = lambda _: None
    bounds: Bounds | None = None
    # Input shapes that verification has to try, beside those that it chooses.
    shapes_to_try: Sequence[Shapes] = ()


@dataclass(frozen=True)
class Attempt:
    model: ir.Model
    driver: Driver
    before: Summary
    memory_before: Memory
    split: splitters.Split
    notes: list[str]
    source_writers: Mapping[str, advice.SourceNode]
    # As the job's, for sizes that are known only once the model is rewritten.
    shapes_to_try: Sequence[Shapes] = ()


def attempt(job: Job, edit_limit: int | None = None) -> Attempt:
    """The same job always makes the same edits, so `edit_limit` replays it up to any one of them."""
    notes: list[str] = []
    job.progress("loading")
    model = preparation.prepare(job.source, job.signature, notes)
    writers = advice.writers(model.graph)
    driver = Driver(preparation.context_for(model, job.target), job.progress, edit_limit)
    driver.context.stock_ops = functools.cache(lambda: stock_ops.of(job.source))
    size = None
    if isinstance(job.split, Budget):
        size = planned_size.choose(model, job.split.max_shapes, job.data, notes)
        planned_size.assume(driver.editor, size)
    before = cost.summarize(model)
    memory_before = memory.analyze(model.graph, job.target.groups)
    declared = declare.declared_bytes(model)
    if changes := interface.plan(model, job.interface):
        interface.apply(driver.editor, changes)
        size = None if size is None else size.adapted(changes)
    split = splitters.Split()
    with suppress(EditLimitError):
        if job.split is not None:
            driver.run(splitters.before_split(job.optimizers))
            job.progress("splitting")
        if isinstance(job.split, Ratio):
            split = splitters.by_ratio(driver, job.split)
        elif job.split is not None and size is not None:
            split = splitters.to_budget(driver, replace(job.split, known_tensors=writers), size, notes)
        driver.run(job.optimizers)
    driver.refresh()
    declare.declare(model, allowance=declared, refine_outputs=bool(job.signature.shapes))
    return Attempt(model, driver, before, memory_before, split, notes, writers, split.shapes_to_try)
