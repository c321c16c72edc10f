"""The report on where a target's profile says that each node runs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

import onnx_ir as ir

from onnxfit.analysis import cost
from onnxfit.cleanup.folding import FoldConstants, FoldShapes
from onnxfit.errors import ModelError
from onnxfit.graph import nodes, values
from onnxfit.graph.load import ModelSource
from onnxfit.options.parsing import OpenShape
from onnxfit.pipeline import advice, preparation
from onnxfit.report import Partition, PartitionReport, PlacedUnit
from onnxfit.rewrite.driver import Driver, PassError
from onnxfit.shapes import declare
from onnxfit.targets import partitioning
from onnxfit.targets.conditions import DYNAMIC_SHAPE
from onnxfit.targets.partitioning import Placement
from onnxfit.targets.target import Target

_UNTOUCHED = advice.Past()
# The shares on the device that a verdict asks for.
_MOST_NODES = 0.75
_HALF_THE_NODES = 0.5


def as_loaded(source: ModelSource, shapes: Mapping[str, OpenShape], target: Target) -> ir.Model:
    """The model as a runtime has it when it partitions: constants folded, and listed weights still inputs."""
    model = preparation.prepare(source, shapes, keep_initializer_inputs=None)
    driver = Driver(preparation.context_for(model, target))
    try:
        driver.run([FoldShapes(), FoldConstants()])
    except PassError as error:
        raise ModelError(f"the model's constants cannot be folded: {error.reason}") from error
    driver.refresh()
    declare.declare(model, allowance=0, refine_outputs=bool(shapes))
    return model


def predict(model: ir.Model, target: Target, past: advice.Past = _UNTOUCHED) -> tuple[Placement, PartitionReport]:
    """With a target that takes everything, a model from `split --devices` is divided by its tags."""
    by_device = target.takes_everything and partitioning.has_devices(model.graph)
    place = partitioning.place_by_device if by_device else partitioning.place
    placed = place(model.graph, target)
    context = preparation.context_for(model, target)
    partitions = [
        Partition(
            part.device,
            [nodes.label(node) for node in part.nodes],
            sum(map(cost.multiply_adds, part.nodes)),
            list(map(values.name, part.inputs())),
            list(map(values.name, written)),
            sum(map(values.nominal_bytes, part.inputs())),
            sum(map(values.nominal_bytes, written)),
        )
        for part, written in zip(placed.parts, placed.outputs())
        if part.device != partitioning.HOST
    ]
    on_host = {node for part in placed.parts if part.device == partitioning.HOST for node in part.nodes}
    total = sum(map(cost.multiply_adds, model.graph))
    verdict = _verdict(placed, target)
    causes = Counter(refusal.cause for refusal in placed.refused.values())
    if_static = None
    if verdict != "YES" and causes[DYNAMIC_SHAPE]:
        if_static = _verdict(partitioning.place(model.graph, target, as_if_static=True), target)
    return placed, PartitionReport(
        target=target.name,
        partitions=partitions,
        node_share=_node_share(placed),
        multiply_add_share=sum(p.multiply_adds for p in partitions) / total if total else _node_share(placed),
        verdict=verdict,
        verdict_if_static=if_static,
        refused=advice.refusals(placed, context, past),
        refused_by_cause=dict(causes),
        units=_placed_units(placed),
        figures=target.costs.counts(model.graph, on_host),
        warnings=advice.warnings(model, target, placed, past),
    )


def _node_share(placed: Placement) -> float:
    def size(node: ir.Node) -> int:
        return 1 + sum(1 for body in nodes.bodies(node) for _ in nodes.walk(body))

    taken = {node for part in placed.partitions for node in part.nodes}
    return sum(map(size, taken)) / max(1, sum(map(size, placed.graph.graph)))


def _verdict(placed: Placement, target: Target) -> str:
    is_fatal = bool(advice.fatal(target, placed, _UNTOUCHED))
    return "NO" if is_fatal else verdict_for(len(placed.partitions), _node_share(placed), target)


def verdict_for(partitions: int, share: float, target: Target) -> str:
    """Each further partition costs copies to and from the device, unless it shares the CPU's memory."""
    count = min(partitions, 1) if target.partitioning.shares_memory else partitions
    if count == 1 and share > _MOST_NODES:
        return "YES"
    return "MAYBE" if (count == 1 and share > _HALF_THE_NODES) or (count == 2 and share > _MOST_NODES) else "NO"


def _placed_units(placed: Placement) -> list[PlacedUnit]:
    home = {unit: index for index, part in enumerate(placed.partitions) for unit in part.units}
    position = {unit: index for index, unit in enumerate(placed.graph.units)}
    return [
        PlacedUnit(
            nodes.label(unit.node),
            unit.node.op_type,
            home.get(unit),
            [position[producer] for producer in placed.graph.producers[unit]],
            placed.refused[unit].reason if unit in placed.refused else None,
        )
        for unit in placed.graph.units
    ]
