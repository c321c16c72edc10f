"""Computes a large tensor again, from smaller ones, for readers that no region could share with its writer."""

from __future__ import annotations

import itertools
from collections.abc import Container
from typing import NamedTuple

import onnx_ir as ir

from onnxfit.analysis import cost
from onnxfit.graph import values
from onnxfit.qdq import quantization
from onnxfit.qdq.units import Unit
from onnxfit.rewrite.editor import Editor
from onnxfit.splitting import ordering
from onnxfit.splitting.pricing import Effort, Work
from onnxfit.splitting.rows import RowMap


class _Kind(NamedTuple):
    """Of prefix: the units that compute a tensor, from tensors that are `shrinkage` times smaller in all."""

    shrinkage: int
    most_units: int
    may_multiply: bool


# Not priced: a band's mask takes about what its scores save by staying in the cache, which is not priced either.
_MASK = _Kind(shrinkage=8, most_units=16, may_multiply=False)
# A bias by relative position comes from row and column numbers, through tensors that are themselves quadratic.
_BIAS = _Kind(shrinkage=64, most_units=32, may_multiply=False)
_LAYERS = _Kind(shrinkage=2, most_units=16, may_multiply=True)


class Repeated(NamedTuple):
    """The nodes that compute a wanted tensor for a second time or more, and the work that they add."""

    nodes: list[ir.Node]
    extra: Effort


def recompute(
    editor: Editor, row_map: RowMap, work: Work, wanted: Container[str], most_work: float, smallest: float
) -> Repeated:
    """For the tensors with the wanted names, and all from the smallest size on that only broadcast smaller ones."""
    units = row_map.graph.units
    position = {unit: index for index, unit in enumerate(units)}
    stretch = _stretches(row_map)
    repeats: list[ir.Node] = []
    extra = Effort()
    unread: set[Unit] = set()
    for unit in reversed(units):
        if unit not in row_map.layers or unit in unread or len(unit.writes) != 1:
            continue
        (value,) = unit.writes
        if values.nominal_bytes(value) < smallest or value.is_graph_output():
            continue
        if value.name in wanted:
            prefix = _affordable_prefix(value, row_map, work, most_work)
        else:
            prefix = _prefix(value, row_map, _MASK)
        if prefix is None:
            continue
        readers = [reader for reader in row_map.readers(value) if stretch[reader] != stretch[unit]]
        served = 0
        copies = []
        for _, group in itertools.groupby(readers, stretch.get):
            together = list(group)
            if all(reader in row_map.layers and value in row_map.layers[reader].cut.values() for reader in together):
                copies.append(_copy_for(editor, sorted(prefix, key=position.__getitem__), together))
                served += len(together)
        if served == len(row_map.readers(value)):
            unread.update(prefix)
            del copies[:1]  # one takes the place of the original
        if value.name in wanted:
            repeats += itertools.chain.from_iterable(copies)
            extra += _effort(prefix, work) * len(copies)
    return Repeated(repeats, extra)


def _stretches(row_map: RowMap) -> dict[Unit, int]:
    """Numbers the units so that only those with one number could be in one region."""
    numbers: dict[Unit, int] = {}
    current = 0
    family = None
    for unit in ordering.ordered(row_map):
        layer = row_map.layers.get(unit)
        whole = () if layer is None else layer.whole_reads
        writers = (row_map.graph.writer.get(value) for value in whole)
        if row_map.family(unit) != family or any(numbers.get(w) == current for w in writers if w is not None):
            current += 1
        family = row_map.family(unit)
        numbers[unit] = current
    return numbers


def _effort(prefix: list[Unit], work: Work) -> Effort:
    return sum((work.effort[unit] for unit in prefix), Effort())


def _affordable_prefix(value: ir.Value, row_map: RowMap, work: Work, most_work: float) -> list[Unit] | None:
    for kind in (_BIAS, _LAYERS):
        prefix = _prefix(value, row_map, kind)
        if prefix is not None and _effort(prefix, work).share_of(work.total) <= most_work:
            return prefix
    return None


def _prefix(value: ir.Value, row_map: RowMap, kind: _Kind) -> list[Unit] | None:
    most_held = values.nominal_bytes(value) // kind.shrinkage
    units: list[Unit] = []
    needed = {value: values.nominal_bytes(value)}
    while sum(needed.values()) > most_held:
        largest = max(needed, key=needed.__getitem__)
        unit = row_map.graph.writer.get(largest)
        if unit is None or unit not in row_map.layers or len(units) == kind.most_units:
            return None
        if not kind.may_multiply and cost.multiply_adds(unit.node):
            return None
        units.append(unit)
        for read in unit.reads:
            is_there_anyway = read.is_graph_input() or quantization.is_weight(read)
            if not is_there_anyway and row_map.graph.writer.get(read) not in units:
                needed[read] = values.nominal_bytes(read)
        for written in unit.writes:
            needed.pop(written, None)
    return units


def _copy_for(editor: Editor, prefix: list[Unit], readers: list[Unit]) -> list[ir.Node]:
    members = [node for reader in readers for node in reader.nodes]
    editor.before(readers[0].node)
    known = len(editor.added)
    copies: dict[ir.Value | None, ir.Value] = {}
    for node in (node for unit in prefix for node in unit.nodes):
        copies.update(zip(node.outputs, editor.copy(node, [copies.get(v, v) for v in node.inputs]).outputs))
    (value,) = prefix[-1].writes
    for node in members:
        for index, read in enumerate(node.inputs):
            if read is value:
                editor.set_input(node, index, copies[value])
    return editor.added[known:]
