"""What a QDQ group is, and the rules that every selector shares."""

from __future__ import annotations

from collections.abc import Callable, Collection, Container, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.qdq import quantization


@dataclass(frozen=True)
class Group:
    """DQs in input order, the op, a Relu or Clip that the Q makes redundant, and the Qs."""

    dqs: tuple[ir.Node, ...]
    target: ir.Node
    activation: ir.Node | None
    qs: tuple[ir.Node, ...]

    @property
    def nodes(self) -> tuple[ir.Node, ...]:
        between = () if self.activation is None else (self.activation,)
        return (*dict.fromkeys(self.dqs), self.target, *between, *self.qs)

    def dq_at(self, index: int) -> ir.Node | None:
        """The DQ that feeds this input of the op."""
        dq = quantization.dq_of(nodes.operand(self.target, index))
        return dq if dq in self.dqs else None

    def input_type(self, index: int) -> ir.DataType | None:
        return None if (dq := self.dq_at(index)) is None else quantization.integer_type(dq)

    @property
    def output_type(self) -> ir.DataType | None:
        return quantization.integer_type(self.qs[0]) if self.qs else None


@dataclass(frozen=True)
class Refusal:
    """Why an op is in no group, and the pass that would repair that, if one would."""

    reason: str
    repair: str | None = None


@dataclass(frozen=True)
class Switches:
    """Narrow or widen every selector at once."""

    allow_16bit: bool = True
    allow_4bit: bool = True
    allow_int8_activations: bool = True
    allow_nonpositive_scale: bool = True
    allow_shared_dq: bool = False
    matmul_to_float: bool = False


@dataclass(frozen=True)
class Selector:
    """The shape of a group around some ops.

    `ops` maps an op (`Conv`, `com.microsoft:Gelu`) to the schema versions allowed; none means all.
    `inputs` are the positions that need a DQ, None for every one present; `optional_inputs` may have one.
    `outputs` likewise need a Q. `check` adds the op's own rule.
    """

    name: str
    ops: Mapping[str, Collection[int]]
    check: Callable[[Group], Refusal | None] = lambda _: None
    inputs: tuple[int, ...] | None = None
    optional_inputs: tuple[int, ...] = ()
    outputs: tuple[int, ...] | None = None
    q_optional: bool = False
    takes_activation: bool = True


def find(node: ir.Node, selector: Selector, switches: Switches, view: Container[ir.Node] | None) -> Group | Refusal:
    def visible(other: ir.Node | None) -> bool:
        return other is not None and other.graph is node.graph and (view is None or other in view)

    dqs = _dqs(node, selector, switches, visible)
    if isinstance(dqs, Refusal):
        return dqs
    q_optional = selector.q_optional or (switches.matmul_to_float and node.op_type == "MatMul")
    group = _with_qs(Group(dqs, node, None, ()), selector, q_optional, visible)
    if isinstance(group, Refusal):
        return group
    return _switched_off(group, switches) or selector.check(group) or group


def _dqs(
    node: ir.Node, selector: Selector, switches: Switches, visible: Callable[[ir.Node | None], bool]
) -> tuple[ir.Node, ...] | Refusal:
    found = []
    for index, value in enumerate(node.inputs):
        if value is None:
            continue
        dq = quantization.dq_of(value)
        needed = selector.inputs is None or index in selector.inputs
        if dq is None or not visible(dq):
            if needed:
                return _missing_dq(node, index, value)
        elif not needed and index not in selector.optional_inputs:
            return Refusal(f"input {index} comes from a DQ, where the op has no quantized form")
        elif values.use_count(value) > 1 and not switches.allow_shared_dq:
            return Refusal(f"the DQ on input {index} has other uses", "unique-dq")
        else:
            found.append(dq)
    return tuple(found)


PROPAGATING = frozenset({"MaxPool", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice"})


def _missing_dq(node: ir.Node, index: int, value: ir.Value) -> Refusal:
    kind = values.dtype(value)
    if kind in quantization.NARROW:
        return Refusal("it works on raw integers", "wrap-integer-ops")
    if values.is_constant(value):
        quantizable = index > 0 and nodes.op(node) in ("Conv", "ConvTranspose", "Gemm")
        return Refusal(f"input {index} is a float constant", "quantize-weights" if quantizable else None)
    movable = nodes.op(node) in PROPAGATING or nodes.source(value, *PROPAGATING) is not None
    return Refusal(f"input {index} does not come from a DQ", "propagate-qdq" if movable else None)


def _with_qs(
    group: Group, selector: Selector, q_optional: bool, visible: Callable[[ir.Node | None], bool]
) -> Group | Refusal:
    node = group.target
    activation = None
    written = nodes.results(node) if selector.outputs is None else [node.outputs[i] for i in selector.outputs]
    if selector.takes_activation and len(written) == 1:
        reader = values.sole_reader(written[0])
        if reader is not None and visible(reader) and nodes.op(reader) in ("Relu", "Clip"):
            q = values.sole_reader(reader.outputs[0])
            if q is not None and visible(q) and quantization.is_q(q) and reader.inputs[0] is written[0]:
                if not quantization.makes_redundant(q, reader):
                    return Refusal(f"the {reader.op_type} before its Q clips more than the Q does")
                activation = reader
                written = [reader.outputs[0]]
    qs = []
    for value in written:
        readers = [n for n, index in value.uses() if index == 0 and quantization.is_q(n) and visible(n)]
        if readers and values.use_count(value) > 1:
            if len(readers) == values.use_count(value):
                return Refusal("its output feeds several Qs", "duplicates")
            return Refusal("its output is used in float as well as by a Q")
        qs += readers
    if len(qs) < len(written) and (qs or not q_optional):
        following = [reader for value in written for reader in value.consumers()]
        movable = any(nodes.op(other) in PROPAGATING for other in (node, *following))
        return Refusal("its output does not go to a Q", "propagate-qdq" if movable else None)
    return Group(group.dqs, node, activation, tuple(qs))


def _switched_off(group: Group, switches: Switches) -> Refusal | None:
    members = (*group.dqs, *group.qs)
    kinds = {quantization.integer_type(member) for member in members}
    if not switches.allow_16bit and kinds & quantization.SIXTEEN_BIT:
        return Refusal("16-bit types are switched off")
    if not switches.allow_4bit and kinds & quantization.FOUR_BIT:
        return Refusal("4-bit types are switched off")
    if not switches.allow_int8_activations and ir.DataType.INT8 in (group.input_type(0), group.output_type):
        return Refusal("int8 activations are switched off", "uint8-activations")
    if not switches.allow_nonpositive_scale:
        scales = (values.array(member.inputs[1]) for member in members)
        if any(scale is None or not (scale > 0).all() for scale in scales):
            return Refusal("a scale is not known to be positive")
    return None
