"""The conditions that a profile can put on an op, and their evaluation."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.ops import families, parameters, windows
from onnxfit.qdq import quantization
from onnxfit.qdq.groups import Group
from onnxfit.rewrite import patterns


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
    last_axis_only: bool = False
    spatial_only: bool = False
    no_cropping: bool = False
    equal_parts: bool = False
    min_kernel: int = 1
    zero_point_zero: bool = False
    follows: tuple[str, ...] | None = None
    feeds: tuple[str, ...] | None = None

    def refusals(self, node: ir.Node, group: Group | None) -> Iterator[Objection]:
        yield from self._shape_refusals(node)
        yield from self._type_refusals(node, group)
        yield from self._operand_refusals(node)
        yield from self._attribute_refusals(node)

    def takes_tensor(self, value: ir.Value) -> bool:
        known = values.dims(value)
        if self.static_shapes and values.static_shape(value) is None:
            return False
        if known is not None and not self.min_rank <= len(known) <= (self.max_rank or len(known)):
            return False
        return self.types is None or type_name(values.dtype(value)) in self.types

    def _shape_refusals(self, node: ir.Node) -> Iterator[Objection]:
        for value in (*nodes.present(node), *nodes.results(node)):
            known = values.dims(value)
            dynamic = [0, 1] if known is None else [axis for axis, d in enumerate(known) if not isinstance(d, int)]
            if (self.static_shapes and dynamic) or (self.static_after_batch and any(dynamic)):
                yield Objection("dynamic shape", f"'{value.name}' has a dynamic shape", "pin it with --input-shape")
            elif known is None:
                continue
            elif self.max_rank is not None and len(known) > self.max_rank:
                fix = "lower-transpose-rank" if nodes.op(node) == "Transpose" else None
                yield Objection("rank", f"'{value.name}' has rank {len(known)}, over {self.max_rank}", fix)
            elif self.max_dim is not None and any(isinstance(d, int) and d > self.max_dim for d in known):
                yield Objection("size", f"'{value.name}' has an axis longer than {self.max_dim}")
            elif self.no_empty_tensors and 0 in known and not values.is_constant(value):
                yield Objection("size", f"'{value.name}' is empty")
        if (rank := values.rank(nodes.operand(node, 0))) is not None and rank < self.min_rank:
            yield Objection("rank", f"its input has rank {rank}, under {self.min_rank}")

    def _type_refusals(self, node: ir.Node, group: Group | None) -> Iterator[Objection]:
        op = nodes.op(node)
        if group is not None:
            kind = type_name(quantization.integer_type(group.dqs[0]))
            if self.quantized_types is not None and kind not in self.quantized_types:
                fix = "uint8-activations" if kind == "int8" and "uint8" in self.quantized_types else None
                yield Objection("element type", f"it is not taken when quantized to {kind}", fix)
            for index in self.matching_inputs:
                other = group.input_type(index)
                if other is not None and other.is_signed() != kind.startswith("int"):
                    fix = "uint8-activations" if (kind, type_name(other)) == ("uint8", "int8") else None
                    yield Objection("element type", f"input {index} has to be signed only if input 0 is", fix)
            return
        value = node.outputs[0] if op in families.QUANTIZE or not node.inputs else node.inputs[op == "Where"]
        if self.types is not None and (kind := type_name(values.dtype(value))) not in self.types:
            raw = kind in (self.quantized_types or ()) and op not in families.QDQ
            fix = "wrap-integer-ops" if raw else f"export it in {self.types[0]}" if self.types else None
            yield Objection("element type", f"it is not taken on {'raw ' if raw else ''}{kind}", fix)

    def _operand_refusals(self, node: ir.Node) -> Iterator[Objection]:
        for index, value in enumerate(node.inputs):
            if value is None:
                continue
            if index in self.absent_inputs:
                yield Objection("input", f"input {index} has to be left out")
            if index in self.constant_inputs and not quantization.is_weight(value):
                fix = "optimize, which turns listed weights into constants" if value.is_initializer() else None
                yield Objection("input", f"input {index} has to be constant", fix)
            quantizer = node if nodes.op(node) in families.QDQ else quantization.dq_of(value)
            if index in self.per_tensor_inputs and quantizer and not quantization.is_per_tensor(quantizer):
                yield Objection("input", f"input {index} has to be quantized per tensor", "quantize it per tensor")
        if self.max_inputs is not None and len(node.inputs) > self.max_inputs:
            yield Objection("input", f"it has more than {self.max_inputs} inputs", "decompose")
        if self.max_outputs is not None and len(nodes.results(node)) > self.max_outputs:
            unread = not any(map(values.use_count, node.outputs[self.max_outputs :]))
            yield Objection("output", f"it has more than {self.max_outputs} output", "dead-code" if unread else None)
        if self.zero_point_zero and (zero := values.array(nodes.operand(node, 2))) is not None and zero.any():
            yield Objection("input", "its zero point is not 0", "quantize symmetrically")
        if self.follows is not None and not nodes.private_source(node.inputs[0], *self.follows):
            yield Objection("op type", f"it is taken only right after {' or '.join(self.follows)}")

        reader = values.sole_reader(node.outputs[0]) if self.feeds is not None else None
        if self.feeds is not None and (reader is None or nodes.op(reader) not in self.feeds):
            yield Objection("op type", f"it is taken only right before {' or '.join(self.feeds)}")

    def _attribute_refusals(self, node: ir.Node) -> Iterator[Objection]:
        if node.version and node.version < self.min_opset:
            yield Objection("opset", f"it needs opset {self.min_opset}", "export at a newer opset")
        for name, allowed in self.attributes.items():
            found = patterns.attribute_or_default(node, name)
            items = found if isinstance(found, list | tuple) else [] if found is None else [found]
            if any(item not in allowed for item in items):
                yield Objection("attribute", f"{name} is {found}; it has to be {' or '.join(map(str, allowed))}")
        for name in self.absent_attributes:
            if name in node.attributes:
                yield Objection("attribute", f"{name} has to be left out")
        rank = values.rank(nodes.operand(node, 0))
        if self.last_axis_only and nodes.opset(node) >= 13 and parameters.axis_of(node, -1) != (rank or 0) - 1:
            yield Objection("attribute", "it is taken only over the last axis")
        if self.spatial_only and (parameters.resize_scales(node) or [])[:2] != [1, 1]:
            yield Objection("attribute", "it may change only the axes after the channels, by constant factors")
        if self.no_cropping and min(map(min, parameters.pad_widths(node) or [(0, 0)])) < 0:
            yield Objection("attribute", "its pads may not be negative")
        if self.equal_parts and len({values.dims(value) for value in node.outputs}) > 1:
            yield Objection("attribute", "its parts have to be equal")
        if self.min_kernel > 1 and max(windows.kernel_shape(node) or (0,)) < self.min_kernel:
            yield Objection("attribute", f"its kernel has to be at least {self.min_kernel} long")


def type_name(kind: ir.DataType | None) -> str:
    """As NumPy and profiles spell it."""
    names = {ir.DataType.FLOAT: "float32", ir.DataType.DOUBLE: "float64", None: "unknown"}
    return names.get(kind) or (kind.name.lower() if kind is not None else "")
