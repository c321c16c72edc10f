"""A target: what one kind of device takes, and which optimizers it asks for."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import onnx_ir as ir

from onnxfit.analysis import cost_models
from onnxfit.analysis.cost_model import CostModel
from onnxfit.graph import internals, nodes, values
from onnxfit.ops import families, maps, permutations
from onnxfit.qdq import quantization
from onnxfit.qdq.groups import Group, Selector
from onnxfit.qdq.selectors import BUILT_IN, SelectorManager, tolerant
from onnxfit.targets.conditions import ELEMENT_TYPE, Conditions, Objection, type_name


@dataclass(frozen=True)
class Filter:
    """Narrows what an optimizer selected, by the node that each selection is about."""

    input_types: tuple[str, ...] | None = None
    single_consumer: bool = False

    def passes(self, node: ir.Node) -> bool:
        if self.input_types is not None and type_name(values.dtype(nodes.operand(node, 0))) not in self.input_types:
            return False
        return not self.single_consumer or all(values.use_count(value) == 1 for value in nodes.results(node))


@dataclass(frozen=True)
class PassRequest:
    """One `[[optimizers]]` entry."""

    name: str
    options: Mapping[str, Any] = field(default_factory=dict)
    partitions_only: bool = False
    filter: Filter = field(default_factory=Filter)


@dataclass(frozen=True)
class SelectorEntry:
    """One `[[selectors]]` entry. The fields mean what they do in a `Selector`."""

    name: str
    ops: tuple[str, ...] = ()
    inputs: tuple[int, ...] | None = None
    optional_inputs: tuple[int, ...] = ()
    outputs: tuple[int, ...] | None = None
    q_optional: bool = False
    takes_activation: bool = True

    def selector(self) -> Selector:
        return Selector(**{**vars(self), "ops": dict.fromkeys(self.ops, ())})


@dataclass(frozen=True)
class Partitioning:
    qdq_groups: bool = True
    stop_ops: tuple[str, ...] = ()
    trivial_ops: tuple[str, ...] = ()
    min_nodes: int = 1
    shares_memory: bool = False


@dataclass(frozen=True)
class Target:
    name: str
    description: str = ""
    source: str = ""
    checked: bool = False
    compiler: str = ""
    cost_model: str = ""
    layout: str = "nchw"
    loops: bool = True
    max_opset: int = 0  # 0 is no limit
    runs_in_float16: bool = False
    fatal_types: tuple[str, ...] = ()
    fatal_ops: tuple[str, ...] = ()
    resizes_any_axis: bool = False
    quantized_forms: tuple[str, ...] = ("uint8",)
    takes_unlisted_ops: bool = False
    every_op: Conditions = field(default_factory=Conditions)
    ops: Mapping[str, Conditions] = field(default_factory=dict)
    without_ops: tuple[str, ...] = ()
    partitioning: Partitioning = field(default_factory=Partitioning)
    optimizers: tuple[PassRequest, ...] = ()
    selectors: tuple[Selector, ...] = ()

    @property
    def channels_last(self) -> bool:
        return self.layout == "nhwc"

    @property
    def takes_everything(self) -> bool:
        return self.takes_unlisted_ops and not self.ops and not self.without_ops and self.every_op == Conditions()

    @property
    def resizes_frames_as_floats(self) -> bool:
        """Whether it converts an input of bytes itself, but cannot resize one. Otherwise the CPU resizes the bytes."""

        def takes_bytes(op: str) -> bool:
            conditions = self.conditions(op)
            return conditions is not None and (conditions.types is None or "uint8" in conditions.types)

        converts_bytes = takes_bytes("Cast") or "uint8" in self.fatal_types  # then nothing else may read them
        return converts_bytes and self.lists("Resize") and not takes_bytes("Resize")

    @property
    def costs(self) -> CostModel:
        return cost_models.of(self)

    @cached_property
    def groups(self) -> SelectorManager:
        """What passes keep together: the built-in selectors, overridden op by op by the target's own."""
        by_op = {op: selector for selector in (*BUILT_IN, *self.selectors) for op in selector.ops}
        narrowed = (replace(selector, ops={op: selector.ops[op]}) for op, selector in by_op.items())
        return SelectorManager(narrowed, tolerant().switches)

    @cached_property
    def manager(self) -> SelectorManager:
        """What the device takes whole or not at all."""
        return self.groups if self.partitioning.qdq_groups else SelectorManager(())

    def judged_as(self, node: ir.Node) -> ir.Node:
        """The op of the group that holds the node, or else the node. A shared DQ goes by its first reader."""
        if quantization.is_dq(node):
            candidates = [reader for reader, _ in itertools.islice(internals.uses(node.outputs[0]), 1)]
        elif quantization.is_q(node) or nodes.op(node) in ("Relu", "Clip"):
            candidates = _writers_above(node)
        else:
            return node
        for candidate in candidates:
            if (group := self.manager.group(candidate)) is not None and node in group.nodes:
                return candidate
        return node

    def fatal_ends(self, graph: ir.Graph) -> list[ir.Value]:
        """The inputs and outputs whose type stops the compiler, since no Q or DQ converts them."""

        def is_quantized(value: ir.Value) -> bool:
            if (writer := value.producer()) is not None:
                return quantization.is_q(writer)
            return all(map(quantization.is_dq, value.consumers()))

        ends = (*nodes.fed_inputs(graph), *graph.outputs)
        return [v for v in ends if type_name(values.dtype(v)) in self.fatal_types and not is_quantized(v)]

    def is_fatal(self, node: ir.Node) -> bool:
        """Whether the node stops the compiler. One that is refused for more than its type goes to the CPU."""
        if nodes.op(node) not in self.fatal_ops:
            return False
        return {refusal.cause for refusal in self.refusals(node, self.manager.group(node))} == {ELEMENT_TYPE}

    def conditions(self, op: str) -> Conditions | None:
        if op in self.without_ops or (op == "Loop" and not self.loops and op not in self.ops):
            return None
        return self.ops.get(op.removeprefix(":"), self.every_op if self.takes_unlisted_ops else None)

    def lists(self, op: str) -> bool:
        return self.conditions(op) is not None

    def takes(self, op: str, tensor: ir.Value) -> bool:
        """Whether the op would be taken on a tensor like this one."""
        return (conditions := self.conditions(op)) is not None and conditions.takes_tensor(tensor)

    def allows(self, op: str, attribute: str, value: object) -> bool:
        if (conditions := self.conditions(op)) is None:
            return False
        return attribute not in conditions.attributes or value in conditions.attributes[attribute]

    def refuses_rank(self, rank: int) -> bool:
        conditions = self.conditions("Transpose")
        return conditions is not None and conditions.refuses_rank(rank)

    def fixes(self, node: ir.Node) -> list[str | None]:
        return [refusal.fix for refusal in self.refusals(node, self.manager.group(node))]

    def refusal(self, node: ir.Node) -> str | None:
        refusals = self.refusals(node, self.manager.group(node))
        return refusals[0].reason if refusals else None

    def refusals(self, node: ir.Node, group: Group | None) -> list[Objection]:
        """Every condition that the node fails, itself or in its bodies."""
        op = nodes.op(node)
        if node.op_type in ("QuantizeLinear", "DequantizeLinear") and not self.lists(op):
            op = node.op_type  # either domain
        if (conditions := self.conditions(op)) is None:
            return [Objection("op type", f"{self.name} has no {op.removeprefix(':')}")]
        found = list(conditions.refusals(node, group))
        if found and op == "Transpose" and self.channels_last and meets_own_layout_change(node):
            found = [refusal for refusal in found if refusal.cause != ELEMENT_TYPE]
        for member in (member for body in nodes.bodies(node) for member in body):
            if reason := self.refusal(member):
                return [
                    *found,
                    Objection("subgraph", f"its body holds {nodes.named(member)}: {reason}"),
                ]
        return found


def _writers_above(node: ir.Node) -> list[ir.Node]:
    """The two nodes above, the farther first, since an activation may stand between a group's op and its Q."""
    if (writer := nodes.required(node).producer()) is None:
        return []
    first = nodes.operand(writer, 0)
    above = None if first is None else first.producer()
    return [writer] if above is None else [above, writer]


def meets_own_layout_change(transpose: ir.Node) -> bool:
    """Whether a channels-last accelerator's own Transpose, next to a convolution or pool, cancels this one."""
    perm = permutations.perm_of(transpose)
    between = families.ELEMENTWISE | families.QDQ
    if perm is None or len(perm) < 3:
        return False
    node: ir.Node | None = transpose
    while node is not None and (node is transpose or nodes.op(node) in between):
        if perm == permutations.to_channels_first(len(perm)):
            node = values.sole_reader(node.outputs[0])
        elif perm == permutations.to_channels_last(len(perm)):
            node = nodes.required(node).producer()
        else:
            return False
    return node is not None and maps.is_channels_first(node)
