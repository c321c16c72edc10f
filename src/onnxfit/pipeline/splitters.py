"""Carries out a split to a memory budget or by ratio, and says what it did."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import onnx_ir as ir

from onnxfit import quantities
from onnxfit.analysis.cost_model import CostModel
from onnxfit.graph import dims as symbolic
from onnxfit.graph import nodes, values
from onnxfit.graph.dims import Axis, Dim
from onnxfit.pipeline import planned_size
from onnxfit.pipeline.planned_size import PlannedSize
from onnxfit.pipeline.steps.base import Split
from onnxfit.qdq.unsigned import GuardSaturation, Uint8Activations
from onnxfit.rewrite.driver import Driver
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.optimizer import Selection
from onnxfit.splitting import budget, channels, enclosure, ratio
from onnxfit.splitting.budget import DEFAULT_EXTRA_WORK, Budget, Decision, Shortfall
from onnxfit.splitting.loops import Join
from onnxfit.splitting.ratio import Ratio
from onnxfit.verifier.draws import Shapes

_SELDOM_TAKEN = ("Loop", "If", "SequenceEmpty", "SequenceInsert", "SequenceLength", "ConcatFromSequence")
_BUDGET_PASS = "memory-budget"
# A second axis is split only if that gets the memory down to this share.
_SECOND_AXIS_GAIN = 0.8
# A model that takes more than this unsplit is verified with short lengths on the axes that were not cut.
_MOST_VERIFIED_BYTES = 1 << 30
_SHORT_LENGTH = 64


def by_ratio(driver: Driver, request: Ratio, costs: CostModel, notes: list[str]) -> Split:
    done = Split()

    def apply(editor: Editor) -> None:
        done.regions, time = (channels if request.axis in ("cin", "cout") else ratio).split(editor, request, costs)
        if not done.regions:
            notes.append("Nothing was split: no layer's work pays for its transfers. --everywhere splits anyway.")
        elif request.devices:
            notes.append(f"By estimate, the devices take {time:.2f} of the time that the fastest of them takes alone.")

    driver.refresh()
    driver.apply("split", Selection((), apply))
    return done


def to_budget(driver: Driver, request: Budget, size: PlannedSize, notes: list[str]) -> Split:
    editor = driver.editor
    graph = editor.model.graph
    driver.refresh()
    notes += filter(None, [planned_size.assume(editor.model, size)])
    unsplit = request.costs.run_bytes(graph)
    if request.limit is not None and request.is_met_by(graph):
        notes.append(f"The model already fits {quantities.format_bytes(request.limit)}, so nothing was split.")
        return Split(estimate=unsplit, size=size)
    if budget.was_split(graph):
        notes.append("The model was split before, so it was left as it is.")
        cause = ", since the model was split before; start from the original"
        return Split(
            estimate=unsplit, size=size, shortfall=None if request.limit is None else Shortfall(unsplit, unsplit, cause)
        )
    if request.makes_unsigned:  # a stock session would run the bands of an int8 region in float
        driver.run([GuardSaturation(add=True), Uint8Activations()])
        driver.refresh()

    done = Split(size=size, estimate_without_bands=budget.lowest_without_bands(editor.model, request).needs)
    cut: list[Dim] = []
    decision = budget.decide(editor, request, notes)
    _write(driver, request, decision, done, cut)
    candidate = decision.candidate
    if candidate.is_bound_by_one_row and (decision.shortfall is not None or request.limit is None):
        second = budget.decide(editor, replace(request, max_extra_work=request.cap - candidate.extra_work), [])
        if second.candidate.needs <= _SECOND_AXIS_GAIN * candidate.needs:
            _write(driver, request, second, done, cut)
            candidate = second.candidate
    if done.shortfall is not None and decision.shortfall is not None:  # only the first names the user's own nodes
        done.shortfall = replace(decision.shortfall, lowest=done.shortfall.lowest)
    done.is_enclosed = candidate.is_enclosed
    if done.is_enclosed:
        driver.apply(_BUDGET_PASS, Selection((), partial(enclosure.enclose, costs=request.costs)))
        notes.append("The model runs inside a Loop of one step, which stops ONNX Runtime from allocating it twice.")
    if done.changes_model and request.join is not None:
        notes.append(_needed_ops(graph, request.join))
    if done.extra_work > DEFAULT_EXTRA_WORK:
        notes.append(
            f"This plan adds about {done.extra_work:.0%} to the model's work. "
            "A looser budget adds less, and --max-extra-work sets a cap."
        )
    if any(not isinstance(length, int) for length in cut):
        done.shapes_to_try = [size.shapes if unsplit <= _MOST_VERIFIED_BYTES else _narrowed(size.shapes, cut, editor)]
    return done


def _write(driver: Driver, request: Budget, decision: Decision, done: Split, cut: list[Dim]) -> None:
    def apply(editor: Editor) -> None:
        written = budget.write(editor, request, decision.candidate)
        done.regions += written.regions
        cut.extend(written.cut_lengths)

    done.shortfall = decision.shortfall
    done.estimate = decision.candidate.needs
    done.extra_work += decision.candidate.extra_work
    if decision.candidate.variant is not None:
        driver.apply(_BUDGET_PASS, Selection((), apply))
        driver.refresh()


def _needed_ops(graph: ir.Graph, join: Join) -> str:
    present = {node.op_type for node in nodes.walk(graph)}
    needed = ", ".join(op for op in _SELDOM_TAKEN if op in present)
    without_sequences = "--target openvino writes Loops with no sequence, and " if join is Join.SEQUENCE else ""
    return f"The result now needs {needed}. If a runtime lacks them, {without_sequences}--no-loops unrolls the bands."


def _narrowed(shapes: Shapes, cut: list[Dim], editor: Editor) -> Shapes:
    def is_free(name: str, axis: int) -> bool:
        value = next(value for value in editor.model.graph.inputs if value.name == name)
        is_dynamic = not isinstance(values.known_dims(value)[axis], int)
        return is_dynamic and all(symbolic.substitute(length, {Axis(name, axis): 1}) == length for length in cut)

    if len(shapes) > 1:  # the lengths of several inputs may have to agree
        return shapes
    return {n: tuple(min(d, _SHORT_LENGTH) if is_free(n, a) else d for a, d in enumerate(s)) for n, s in shapes.items()}
