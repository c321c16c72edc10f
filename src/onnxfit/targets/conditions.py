"""The conditions that a profile can put on an op, and their evaluation."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.graph.dims import Dims
from onnxfit.ops import families, parameters, since
from onnxfit.qdq import quantization
from onnxfit.qdq.groups import Group
from onnxfit.rewrite import biases, patterns
from onnxfit.targets import geometry

# The cause that pinning the input shapes may remove.
DYNAMIC_SHAPE = "dynamic shape"
ELEMENT_TYPE = "element type"


@dataclass(frozen=True)
class Objection:
    """A condition that a node fails. `cause` is one of a few words that reports count by."""

    cause: str
    reason: str
    fix: str | None = None


@dataclass(frozen=True)
class Conditions:
    """The fields are the keys of an `[ops.NAME]` table; docs/targets.md explains each."""

    types: tuple[str, ...] | None = None
    quantized_types: tuple[str, ...] | None = None
    static_shapes: bool = False
    static_after_batch: bool = False
    min_rank: int = 0
    max_rank: int | None = None
    max_dim: int | None = None
    no_empty_tensors: bool = False
    constant_inputs: tuple[int, ...] = ()
    absent_inputs: tuple[int, ...] = ()
    per_tensor_inputs: tuple[int, ...] = ()
    matching_inputs: tuple[int, ...] = ()
    max_inputs: int | None = None
    max_outputs: int | None = None
    min_opset: int = 0
    attributes: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    absent_attributes: tuple[str, ...] = ()
    stated_attributes: tuple[str, ...] = ()
    last_axis_only: bool = False
    spatial_only: bool = False
    no_cropping: bool = False
    equal_parts: bool = False
    min_kernel: int = 1
    zero_point_zero: bool = False
    follows: tuple[str, ...] | None = None
    feeds: tuple[str, ...] | None = None
    boundary_types: tuple[str, ...] = ()
    vector_inputs: tuple[int, ...] = ()
    channel_inputs: tuple[int, ...] = ()
    equal_batches: bool = False
    same_quantization: bool = False
    max_attributes: Mapping[str, int] = field(default_factory=dict)
    max_kernel: int | None = None
    on_axes: tuple[int, ...] | None = None
    bounds: tuple[tuple[float, ...], ...] | None = None
    depthwise_only: bool = False
    stated_inputs: tuple[int, ...] = ()
    input_ranks: Mapping[int, tuple[int, ...]] = field(default_factory=dict)
    max_input_values: Mapping[int, int] = field(default_factory=dict)
    static_axis: bool = False
    equal_pads: bool = False
    resize_factors: geometry.Factors | None = None
    matmul_only: bool = False
    output_quantization: tuple[float, ...] | None = None
    any_of: tuple[Conditions, ...] = ()

    def refusals(self, node: ir.Node, group: Group | None) -> Iterator[Objection]:
        yield from self._shape_refusals(node)
        yield from self._type_refusals(node, group)
        yield from self._operand_refusals(node)
        yield from self._attribute_refusals(node)
        yield from self._geometry_refusals(node)
        yield from self._neighbour_refusals(node)
        alternatives = [list(conditions.refusals(node, group)) for conditions in self.any_of]
        yield from min(alternatives, key=_distance, default=[])

    def takes_tensor(self, value: ir.Value) -> bool:
        known = values.dims(value)
        if self.static_shapes and values.static_shape(value) is None:
            return False
        if known is not None and (len(known) < self.min_rank or self.refuses_rank(len(known))):
            return False
        kind = type_name(values.dtype(value))
        return kind not in self.boundary_types and (self.types is None or kind in self.types)

    def refuses_rank(self, rank: int) -> bool:
        return self.max_rank is not None and rank > self.max_rank

    def _shape_refusals(self, node: ir.Node) -> Iterator[Objection]:
        for value in (*nodes.present(node), *nodes.results(node)):
            known = values.dims(value)
            if (self.static_shapes and _is_dynamic(known, 0)) or (self.static_after_batch and _is_dynamic(known, 1)):
                yield Objection(DYNAMIC_SHAPE, f"'{value.name}' has a dynamic shape", "pin it with --input-shape")
            elif known is None:
                continue
            elif self.refuses_rank(len(known)):
                fix = "lower-transpose-rank" if nodes.op(node) == "Transpose" else None
                yield Objection("rank", f"'{value.name}' has rank {len(known)}, over {self.max_rank}", fix)
            elif self.max_dim is not None and any(isinstance(d, int) and d > self.max_dim for d in known):
                yield Objection("size", f"'{value.name}' has an axis longer than {self.max_dim}")
            elif self.no_empty_tensors and 0 in known and not values.is_constant(value):
                yield Objection("size", f"'{value.name}' is empty")
        if (rank := values.rank(nodes.operand(node, 0))) is not None and rank < self.min_rank:
            yield Objection("rank", f"its input has rank {rank}, under {self.min_rank}")

    def _type_refusals(self, node: ir.Node, group: Group | None) -> Iterator[Objection]:
        if group is not None:
            yield from self._group_refusals(group)
            return
        op = nodes.op(node)
        value = node.outputs[0] if op in families.QUANTIZE or not node.inputs else node.inputs[op == "Where"]
        kind = type_name(values.dtype(value))
        if self.types is not None and kind not in self.types:
            is_raw = self.quantized_types is not None and kind in self.quantized_types and op not in families.QDQ
            if is_raw:
                yield Objection(ELEMENT_TYPE, f"it is not taken on raw {kind}", "wrap-integer-ops")
            else:
                fix = _unsigned_fix(kind, self.types) if op in families.QDQ else None
                fix = fix or (f"export it in {self.types[0]}" if self.types else None)
                yield Objection(ELEMENT_TYPE, f"it is not taken on {kind}", fix)
        data = nodes.present(node)[: 1 if op in families.QDQ else None]
        for tensor in (*data, *nodes.results(node)) if self.boundary_types else ():
            held = type_name(values.dtype(tensor))
            is_at_boundary = tensor.is_graph_input() or tensor.is_graph_output()
            if held in self.boundary_types and not (op in ("Cast", "DequantizeLinear") and is_at_boundary):
                yield Objection(ELEMENT_TYPE, f"{held} is taken only in a Cast at the model's input or output")

    def _group_refusals(self, group: Group) -> Iterator[Objection]:
        kind = type_name(quantization.integer_type(group.dqs[0]))
        if self.quantized_types is not None and kind not in self.quantized_types:
            fix = _unsigned_fix(kind, self.quantized_types)
            yield Objection(ELEMENT_TYPE, f"it is not taken when quantized to {kind}", fix)
        for index in self.matching_inputs:
            other = group.input_type(index)
            if other is not None and other.is_signed() != kind.startswith("int"):
                fix = "uint8-activations" if (kind, type_name(other)) == ("uint8", "int8") else None
                yield Objection(ELEMENT_TYPE, f"input {index} has to be signed only if input 0 is", fix)
        if self.same_quantization and any(quantization.grid(q) != quantization.grid(group.dqs[0]) for q in group.qs):
            yield Objection("input", "its input and its output need the same scale and zero point")
        if self.output_quantization is not None and not all(_is_on(self.output_quantization, q) for q in group.qs):
            scale, zero = self.output_quantization
            yield Objection("output", f"its output needs the scale {scale:g} and the zero point {zero:g}")

    def _operand_refusals(self, node: ir.Node) -> Iterator[Objection]:
        for index, value in enumerate(node.inputs):
            if value is None:
                continue
            if index in self.absent_inputs:
                yield Objection("input", f"input {index} has to be left out")
            if index in self.constant_inputs and not quantization.is_weight(value):
                fix = "optimize, which turns listed weights into constants" if value.is_initializer() else None
                yield Objection("input", f"input {index} has to be constant", fix)
            if index in self.vector_inputs and not biases.is_bias(value, node.outputs[0]):
                yield Objection("input", f"input {index} has to be a vector along the last axis")
            if index in self.channel_inputs and not geometry.is_per_channel(value):
                yield Objection("input", f"input {index} needs the shape [C, 1, 1], or one element")
            if index in self.input_ranks and (rank := values.rank(value)) not in (None, *self.input_ranks[index]):
                yield Objection("rank", f"input {index} may not have rank {rank}")
            if index in self.max_input_values and (values.scalar(value) or 0) > self.max_input_values[index]:
                yield Objection("input", f"input {index} has to be {self.max_input_values[index]} at most")
            quantizer = node if nodes.op(node) in families.QDQ else quantization.dq_of(value)
            if index in self.per_tensor_inputs and quantizer and not quantization.is_per_tensor(quantizer):
                yield Objection("input", f"input {index} has to be quantized per tensor", "quantize it per tensor")
        for index in self.stated_inputs:
            if nodes.operand(node, index) is None:
                yield Objection("input", f"input {index} has to be given")
        if self.max_inputs is not None and len(node.inputs) > self.max_inputs:
            yield Objection("input", f"it has more than {self.max_inputs} inputs", "decompose")
        if self.max_outputs is not None and len(nodes.results(node)) > self.max_outputs:
            unread = not any(map(values.use_count, node.outputs[self.max_outputs :]))
            yield Objection("output", f"it has more than {self.max_outputs} output", "dead-code" if unread else None)
        if self.zero_point_zero and (zero := values.array(nodes.operand(node, 2))) is not None and zero.any():
            yield Objection("input", "its zero point is not 0", "quantize symmetrically")
        if self.equal_batches and not geometry.have_equal_batches(node):
            yield Objection("input", "its inputs need the same lengths before their last two axes")

    def _neighbour_refusals(self, node: ir.Node) -> Iterator[Objection]:
        if self.follows is not None and not nodes.private_source(node.inputs[0], *self.follows):
            yield Objection("op type", f"it is taken only right after {' or '.join(self.follows)}")
        if self.feeds is not None:
            reader = values.sole_reader(node.outputs[0])
            if reader is None or nodes.op(reader) not in self.feeds:
                yield Objection("op type", f"it is taken only right before {' or '.join(self.feeds)}")

    def _attribute_refusals(self, node: ir.Node) -> Iterator[Objection]:
        if node.version and node.version < self.min_opset:
            yield Objection("opset", f"it needs opset {self.min_opset}", "export at a newer opset")
        for name, allowed in self.attributes.items():
            found = patterns.attribute_or_default(node, name)
            if any(item not in allowed for item in _items(found)):
                yield Objection("attribute", f"{name} is {found}; it has to be {' or '.join(map(str, allowed))}")
        for name, limit in self.max_attributes.items():
            found = patterns.attribute_or_default(node, name)
            if any(isinstance(item, int | float) and item > limit for item in _items(found)):
                yield Objection("attribute", f"{name} is {found}; it has to be {limit} at most")
        for name in self.absent_attributes:
            if name in node.attributes:
                yield Objection("attribute", f"{name} has to be left out")
        for name in self.stated_attributes:
            if name not in node.attributes:
                yield Objection("attribute", f"{name} has to be written out", "state-attributes")
        if self.bounds is not None and parameters.clip_bounds(node) not in self.bounds:
            ranges = " or ".join(str(list(pair)) for pair in self.bounds)
            yield Objection("attribute", f"it may clip only to {ranges}")

    def _geometry_refusals(self, node: ir.Node) -> Iterator[Objection]:
        if (
            self.last_axis_only
            and nodes.opset(node) >= since.SOFTMAX_ON_ONE_AXIS
            and not geometry.works_only_on(node, (-1,))
        ):
            yield Objection("attribute", "it is taken only over the last axis")
        if self.on_axes is not None and not geometry.works_only_on(node, self.on_axes):
            yield Objection("attribute", f"it is taken only on axis {' or '.join(map(str, self.on_axes))}")
        if self.spatial_only and not geometry.keeps_batch_and_channels(node):
            yield Objection("attribute", "it may change only the axes after the channels, by constant amounts")
        if self.no_cropping and (widths := parameters.pad_widths(node)) and min(map(min, widths)) < 0:
            yield Objection("attribute", "its pads may not be negative")
        if self.equal_parts and len({values.dims(value) for value in node.outputs}) > 1:
            yield Objection("attribute", "its parts have to be equal")
        if self.static_axis and not geometry.has_static_axis(node):
            yield Objection(DYNAMIC_SHAPE, "its axis has a dynamic length", "pin it with --input-shape")
        if self.equal_pads and len(set(nodes.attribute(node, "pads", ()))) > 1:
            yield Objection("attribute", "its pads have to be equal")
        if self.resize_factors is not None and not geometry.resizes_by(node, self.resize_factors):
            yield Objection("attribute", "it is not taken with these factors")
        if self.matmul_only and not geometry.is_matmul(node):
            yield Objection("attribute", "its equation is not that of a MatMul")
        if self.depthwise_only and not geometry.is_depthwise(node):
            yield Objection("attribute", "its groups have to be of one channel each")
        if self.min_kernel > 1 and not ((kernel := geometry.kernel(node)) and max(kernel) >= self.min_kernel):
            yield Objection("attribute", f"its kernel has to be at least {self.min_kernel} long")
        if self.max_kernel is not None and not ((kernel := geometry.kernel(node)) and max(kernel) <= self.max_kernel):
            yield Objection("attribute", f"its kernel may be {self.max_kernel} long at most")


def _distance(objections: list[Objection]) -> tuple[int, int]:
    """How far a node is from meeting an alternative. One that pinning the shapes would meet is the nearest."""
    return sum(objection.cause != DYNAMIC_SHAPE for objection in objections), len(objections)


def _is_dynamic(known: Dims | None, first_axis: int) -> bool:
    return known is None or not all(isinstance(dim, int) for dim in known[first_axis:])


def _items(attribute: Any) -> Sequence[Any]:
    if attribute is None:
        return ()
    return attribute if isinstance(attribute, list | tuple) else (attribute,)


def _is_on(scale_and_zero: tuple[float, ...], q: ir.Node) -> bool:
    return (grid := quantization.grid(q)) is not None and (grid.scale, grid.zero) == scale_and_zero


def _unsigned_fix(kind: str, taken: tuple[str, ...]) -> str | None:
    return f"u{kind}-activations" if kind in ("int8", "int16") and f"u{kind}" in taken else None


def type_name(kind: ir.DataType | None) -> str:
    """As NumPy and profiles spell it."""
    if kind is None:
        return "unknown"
    return {ir.DataType.FLOAT: "float32", ir.DataType.DOUBLE: "float64"}.get(kind, kind.name.lower())
