"""One pass of the whole pipeline over a fresh copy of the model."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import onnx_ir as ir

from onnxfit.analysis import cost, memory
from onnxfit.graph import save
from onnxfit.graph.load import ModelSource
from onnxfit.layout import interface
from onnxfit.pipeline import preparation, splitters
from onnxfit.pipeline.preparation import Signature
from onnxfit.report import Memory, Summary
from onnxfit.rewrite.driver import Driver, EditLimitError
from onnxfit.rewrite.optimizer import Optimizer
from onnxfit.runtime.session import Feeds
from onnxfit.shapes import declare
from onnxfit.splitting.budget import Budget
from onnxfit.splitting.ratio import Ratio
from onnxfit.targets.target import Target


@dataclass(frozen=True)
class Job:
    source: ModelSource
    signature: Signature
    target: Target
    optimizers: Sequence[Optimizer]
    interface: interface.Request = field(default_factory=interface.Request)
    split: Budget | Ratio | None = None
    verify: bool = True
    data: Feeds | None = None
    progress: Callable[[str], None] = lambda _: None


@dataclass(frozen=True)
class Attempt:
    model: ir.Model
    driver: Driver
    before: Summary
    memory_before: Memory
    split: splitters.Split
    notes: list[str]
    data_files: frozenset[Path]


@contextmanager
def _collector_paused() -> Iterator[None]:
    """A graph is a great many long-lived objects. Scanning them again and again takes a third of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_collector_paused()
def attempt(job: Job, edit_limit: int | None = None) -> Attempt:
    """The same job always makes the same edits, so `edit_limit` replays it up to any one of them."""
    notes: list[str] = []
    job.progress("loading")
    model = preparation.prepare(job.source, job.signature, notes)
    before, memory_before = cost.summarize(model), memory.analyze(model.graph)
    declared, data_files = declare.declared_bytes(model), frozenset(save.data_files(model))
    driver = Driver(preparation.context_for(model, job.target), job.progress, edit_limit)
    if changes := interface.plan(model, job.interface):
        interface.apply(driver.editor, changes)
    split = splitters.Split()
    with suppress(EditLimitError):
        driver.run(job.optimizers)
        if job.split is not None:
            job.progress("splitting")
            split = splitters.split(driver, job.split, job.optimizers, notes)
    driver.refresh()
    declare.declare(model, allowance=declared, refine_outputs=bool(job.signature.shapes))
    return Attempt(model, driver, before, memory_before, split, notes, data_files)
