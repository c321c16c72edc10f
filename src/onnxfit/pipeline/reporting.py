"""Makes the report of a job, once, from the model that it ends with."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnxfit.analysis import cost, memory, quantized
from onnxfit.errors import UnmetError
from onnxfit.graph import nodes
from onnxfit.layout import remaining
from onnxfit.pipeline import advice, budgeting, compiling, measuring, placement, preparation, suggestions, verification
from onnxfit.pipeline.stages import Stage
from onnxfit.pipeline.steps.base import State
from onnxfit.pipeline.steps.rewrite import Rewrite
from onnxfit.pipeline.steps.split import SplitByRatio, SplitToBudget
from onnxfit.report import Finding, OptimizeReport, PartitionReport, PassRecord, RolledBack, Trial, Verification
from onnxfit.rewrite.optimizer import Exactness
from onnxfit.verifier import verdicts
from onnxfit.verifier.reference import Subject


@dataclass(frozen=True)
class Settled:
    """A stage as it was kept. `measured` is the memory that its result took, where a budget asked."""

    stage: Stage
    state: State
    verdict: Verification | None
    rolled_back: list[RolledBack]
    trials: list[Trial]
    measured: int | None


def report(done: Sequence[Settled]) -> OptimizeReport:
    final = done[-1].state
    model = final.model
    found = final.found
    options = final.request.options
    target = final.request.target
    assert found.before is not None
    facts = OptimizeReport(
        target=target.name,
        before=found.before.summary,
        after=cost.summarize(model),
        passes=_passes(done),
        rolled_back=[entry for settled in done for entry in settled.rolled_back],
        verification=verdicts.about(
            "the result is", verdicts.merged([s.verdict for s in done if s.verdict is not None])
        ),
        transposes=remaining.transposes(preparation.context_for(model, target)),
        memory_before=found.before.memory,
        memory_after=replace(memory.analyze(model.graph, target.groups), measured=_measured_memory(done)),
        memory_budget=options.memory_budget if isinstance(options.memory_budget, int) else None,
        regions=found.split.regions,
        malformed=quantized.malformed(model.graph, target.groups),
        placement=None if target.takes_everything else _placement(done),
        notes=list(dict.fromkeys([*found.notes, *_runtime_only_ops(model.graph)])),
        changes=found.changes,
        streaming=found.streaming,
        quantized=found.quantized,
    )
    facts = _timed(facts, done)
    return replace(facts, next_steps=suggestions.after(facts, options))


def _passes(done: Sequence[Settled]) -> list[PassRecord]:
    drivers = [settled.state.driver for settled in done if settled.state.has_run_passes]
    applied = Counter(name for driver in drivers for name in driver.history)
    exactness = {optimizer.name: optimizer.exactness for settled in done for optimizer in settled.stage.optimizers}
    records = [
        PassRecord(
            name,
            exactness.get(name, Exactness.EXACT).value,
            applied[name],
            [
                Finding(nodes.label(node), node.op_type, reason)
                for node, reason in drivers[-1].declined[name].items()
                if node.graph is not None
            ],
        )
        for name in dict.fromkeys((*exactness, *applied))
    ]
    return [record for record in records if record.applied or record.declined]


def _placement(done: Sequence[Settled]) -> PartitionReport:
    """As `partition` would find it for the written file. A result that is known not to compile is refused."""
    final = done[-1].state
    target = final.request.target
    passes = {optimizer.name for settled in done for optimizer in settled.stage.optimizers}
    past = advice.Past(passes, final.found.source_writers)
    loaded = placement.as_loaded(final.model, {}, target)
    placed, predicted = placement.predict(loaded, target, past)
    if wrong := advice.infinite_factors(target, placed, past):
        raise UnmetError(
            f"{wrong[0].op} '{wrong[0].node}' would be wrong, so nothing was written: {wrong[0].reason}. If that is a "
            f"mask's fill, add --enable {wrong[0].fix}; otherwise cut the node off with --inputs or --outputs"
        )
    found = compiling.checked(loaded, target, placed, predicted, final.request.options)
    compiles = found.check is not None and found.check.error is None
    if not compiles and (fatal := advice.fatal(target, placed, past)):
        raise UnmetError(f"{fatal[0].reason}, so nothing was written; {fatal[0].fix}")
    if found.check is not None and (error := found.check.error or "").startswith(compiling.DOES_NOT_COMPILE):
        raise UnmetError(f"on {target.name}, {error}. Nothing was written; --no-compiler writes it all the same")
    return found


def _measured_memory(done: Sequence[Settled]) -> int | None:
    """A stage after the budget's may have changed what was measured there."""
    if all(settled.measured is None for settled in done):
        return None
    return budgeting.measure(done[-1].state) if done[-1].measured is None else done[-1].measured


def _timed(facts: OptimizeReport, done: Sequence[Settled]) -> OptimizeReport:
    """The model is final by now, so no timing can change it."""
    final = done[-1].state
    options = final.request.options
    if options.tune or options.profile:
        with _original(done) as original:
            latency, timing = measuring.compare(original.runnable, final, [t for s in done for t in s.trials])
        return replace(facts, latency=latency, timing=timing)
    has_run = facts.verification.runs > 0
    if not options.latency or options.ratio or not has_run or not measuring.is_quick_to_time(facts):
        return facts
    with _original(done) as original:
        return replace(facts, latency=measuring.glance(original.runnable, final, facts.before.weight_bytes))


def _original(done: Sequence[Settled]) -> AbstractContextManager[Subject]:
    """The earliest model that takes the result's inputs, with no pass run on it."""
    changing = [s for s in done if s.state.relation.changes_inputs or s.state.relation.edits_original]
    stage = (changing or done[:1])[-1].stage
    for kind in (Rewrite, SplitToBudget, SplitByRatio):
        stage = stage.changed(kind, lambda _: None)
    done[-1].state.progress("timing the result")
    if changing:
        return verification.as_saved(stage.attempt().model)
    loaded = preparation.prepare(stage.source, {}, stage.request.options.keep_initializer_inputs)
    return verification.as_given(stage.source, loaded)


def _runtime_only_ops(graph: ir.Graph) -> list[str]:
    ops = sorted({node.op_type for node in nodes.walk(graph) if node.domain == "com.microsoft"})
    return [f"The result has com.microsoft ops, which only ONNX Runtime runs: {', '.join(ops)}."] if ops else []
