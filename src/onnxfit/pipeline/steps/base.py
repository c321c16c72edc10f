"""What a step is, and the state that it works on."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import onnx_ir as ir

from onnxfit import samples
from onnxfit.graph.load import ModelSource
from onnxfit.pipeline import advice, planned_size, preparation, stock_ops, verification
from onnxfit.pipeline.planned_size import PlannedSize
from onnxfit.pipeline.request import Request
from onnxfit.relations import Relation, composed
from onnxfit.report import Change, Memory, Quantized, SplitRegion, Streaming, Summary
from onnxfit.rewrite.driver import Driver
from onnxfit.rewrite.optimizer import Context
from onnxfit.runtime.base import Shapes
from onnxfit.samples import Samples
from onnxfit.targets.loading import load_target

if TYPE_CHECKING:
    from onnxfit.splitting.budget import Shortfall


class Step(ABC):
    """One change to a model, as a frozen dataclass. The same step on the same model always makes the same edits."""

    # A step that is not checked alone is verified together with its neighbours of the same kind.
    is_checked_alone: ClassVar[bool] = True
    # Such a step is verified together with those after it only.
    starts_a_stage: ClassVar[bool] = False
    # After the last such step, the user's data has to fit the model.
    may_change_inputs: ClassVar[bool] = False

    @abstractmethod
    def apply(self, state: State) -> Relation | None:
        """Changes `state.model`, and returns how it now stands to what it was. None if nothing had to change."""


class Figures(NamedTuple):
    summary: Summary
    memory: Memory


@dataclass
class Split:
    """What a split did. `shapes_to_try` take every Loop through several steps."""

    regions: list[SplitRegion] = field(default_factory=list)
    is_enclosed: bool = False
    shortfall: Shortfall | None = None
    estimate: int = 0
    estimate_without_bands: int = 0
    extra_work: float = 0
    shapes_to_try: list[Shapes] = field(default_factory=list)
    size: PlannedSize | None = None

    @property
    def changes_model(self) -> bool:
        return bool(self.regions) or self.is_enclosed


@dataclass
class Findings:
    """What the steps so far have learned, for later steps and for the report."""

    notes: list[str] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    before: Figures | None = None
    source_writers: Mapping[str, advice.SourceNode] = field(default_factory=dict)
    samples: Samples | None = None
    size: PlannedSize | None = None
    split: Split = field(default_factory=Split)
    streaming: Streaming | None = None
    quantized: Quantized | None = None
    # Input shapes that verification has to try, beside those that it chooses.
    shapes_to_try: Sequence[Shapes] = ()
    # Once an input is pinned, the lengths that follow for the outputs are declared too.
    has_pins: bool = False
    # Why this machine cannot run the model any more, if it cannot.
    cannot_run: str | None = None

    def copy(self) -> Findings:
        return replace(self, notes=list(self.notes), changes=list(self.changes))


class State:
    """A private copy of `source`, and what is known about it. `relations` are those of the steps so far."""

    def __init__(self, source: ModelSource, request: Request, found: Findings, edit_limit: int | None = None) -> None:
        self.source = source
        self.request = request
        self.found = found
        self.relations: list[Relation] = []
        self.progress = request.options.progress
        self._edit_limit = edit_limit
        self.model: ir.Model = preparation.prepare(source, {}, request.options.keep_initializer_inputs, found.notes)
        self.earlier_changes = functools.partial(verification.recorded_changes, dict(self.model.metadata_props))
        if found.size is not None:
            planned_size.assume(self.model, found.size)

    @property
    def relation(self) -> Relation:
        """How the model stands to the source."""
        return composed(self.relations)

    @functools.cached_property
    def driver(self) -> Driver:
        """Runs passes for the target. Its edits are counted, so that they can be replayed up to any one of them."""
        driver = Driver(preparation.context_for(self.model, self.request.target), self.progress, self._edit_limit)
        driver.context.stock_ops = functools.cache(functools.partial(stock_ops.of, self.source))
        return driver

    @property
    def has_run_passes(self) -> bool:
        return "driver" in vars(self)

    def plain_context(self) -> Context:
        """For a requested change. The target has its say later, when the passes can repair what it refuses."""
        return preparation.context_for(self.model, replace(load_target("generic"), loops=self.request.target.loops))

    def record(self, name: str, summary: str, error: float | None = None) -> None:
        """Tells the report about a change that the user asked for."""
        self.found.changes.append(Change(name, summary, error))

    def fit_samples(self, relation: Relation, *, is_final: bool) -> None:
        """The data may have the form of the model before a change, or after it. The later one counts."""
        if (data := self.request.data) is None:
            return
        earlier = self.found.samples
        fitting = samples.if_fitting(data, self.model)
        self.found.samples = fitting or (earlier and earlier.carried(relation))
        if self.found.samples is None and is_final:
            samples.for_model(data, self.model)
