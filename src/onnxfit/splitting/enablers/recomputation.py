"""Rewrites a graph so that each sweep computes what `sweeps` decided: some units move to a later one, or run again."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnxfit.qdq.units import Unit
from onnxfit.rewrite.editor import Editor
from onnxfit.splitting import placing
from onnxfit.splitting.enablers.sweeps import Scheduler, Sweep, Terms
from onnxfit.splitting.pricing import Effort, Work
from onnxfit.splitting.rows import RowMap


class Repeated(NamedTuple):
    """The nodes that compute a tensor for a second time or more, and the work that they add."""

    nodes: list[ir.Node]
    extra: Effort
    is_final: bool  # whether no sweep stores enough for any price to change it


def recompute(editor: Editor, row_map: RowMap, work: Work, terms: Terms) -> Repeated:
    """A unit that moves is copied, and its original is left unread."""
    scheduler = Scheduler(row_map, work, terms)
    sweeps = list(scheduler.sweeps())
    if any(sweep.run != sweep.own for sweep in sweeps):
        placing.reorder(editor, scheduler.order)
    operands = {unit: unit.node.inputs for unit in scheduler.order}  # before any is given a copy to read
    latest: dict[ir.Value | None, ir.Value] = {}
    has_run: set[Unit] = set()
    repeats = []
    extra = Effort()
    for sweep in sweeps:
        for unit, copy in _write(editor, sweep, operands, latest).items():
            if unit in has_run and unit not in scheduler.masks:
                repeats.append(copy)
                extra += work.effort[unit]
        has_run.update(sweep.run)
    return Repeated(repeats, extra, terms.price > 0 and all(sweep.stored < terms.least_saving for sweep in sweeps))


def _write(
    editor: Editor,
    sweep: Sweep,
    operands: Mapping[Unit, Sequence[ir.Value | None]],
    latest: dict[ir.Value | None, ir.Value],
) -> dict[Unit, ir.Node]:
    """Returns the copies. Each goes just before the first of the sweep's own units that needs it.

    `latest` holds the last copy of each tensor that has one.
    """
    own = {unit: index for index, unit in enumerate(sweep.own)}
    needed_at: dict[ir.Value, int] = {}
    place: dict[Unit, int] = {}
    for unit in reversed(sweep.run):
        place[unit] = own[unit] if unit in own else min(needed_at.get(value, len(own) - 1) for value in unit.writes)
        for value in unit.reads:
            needed_at[value] = min(place[unit], needed_at.get(value, place[unit]))
    copies = {}
    for unit in sweep.run:
        node = unit.node
        if unit not in own:
            editor.before(sweep.own[place[unit]].node)
            copies[unit] = editor.copy(node, [latest.get(value, value) for value in operands[unit]])
            latest.update(zip(node.outputs, copies[unit].outputs))
            continue
        for index, operand in enumerate(node.inputs):
            if operand in latest:
                editor.set_input(node, index, latest[operand])
    return copies
