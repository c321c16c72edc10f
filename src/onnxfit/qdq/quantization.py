"""The parameters of one QuantizeLinear or DequantizeLinear node."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.graph.tensors import Array
from onnxfit.ops import families, parameters
from onnxfit.rewrite.editor import Editor

_T = ir.DataType
EIGHT_BIT = frozenset({_T.INT8, _T.UINT8})
SIXTEEN_BIT = frozenset({_T.INT16, _T.UINT16})
FOUR_BIT = frozenset({_T.INT4, _T.UINT4})
# What Q can write and float32 holds exactly.
NARROW = EIGHT_BIT | SIXTEEN_BIT | FOUR_BIT


@dataclass(frozen=True)
class Grid:
    """Constant per-tensor parameters. Two nodes have the *same parameters* if their grids are equal."""

    scale: float
    zero: int
    integer_type: ir.DataType
    scale_type: ir.DataType

    @staticmethod
    def of_whole_numbers(integer_type: ir.DataType) -> Grid:
        """Each integer stands for itself."""
        return Grid(1.0, 0, integer_type, _T.FLOAT)

    @property
    def limits(self) -> tuple[int, int]:
        return int(self.integer_type.min), int(self.integer_type.max)

    @property
    def round_trips(self) -> bool:
        """Whether DQ and then Q gives back every integer."""
        return self.integer_type in NARROW and self.scale_type is _T.FLOAT and 1e-30 < self.scale < 1e30

    def quantized(self, real: float) -> float:
        """Before saturation; infinite where the division overflows."""
        with np.errstate(over="ignore"):
            return float(np.rint(np.float32(real) / np.float32(self.scale))) + self.zero

    def operands(self, editor: Editor) -> tuple[ir.Value, ir.Value]:
        scale = editor.constant(self.scale, self.scale_type.numpy())
        return scale, editor.constant(self.zero, self.integer_type.numpy())


def is_q(node: ir.Node | None) -> bool:
    return node is not None and nodes.op(node) in families.QUANTIZE


def is_dq(node: ir.Node | None) -> bool:
    return node is not None and nodes.op(node) in families.DEQUANTIZE


def dq_of(value: ir.Value | None) -> ir.Node | None:
    return nodes.source(value, *families.DEQUANTIZE)


def q_of(value: ir.Value | None) -> ir.Node | None:
    return nodes.source(value, *families.QUANTIZE)


def integer_type(node: ir.Node) -> ir.DataType | None:
    return values.dtype(node.outputs[0] if is_q(node) else node.inputs[0])


def is_per_tensor(node: ir.Node) -> bool:
    shape = values.static_shape(nodes.operand(node, 1))
    return shape is not None and math.prod(shape) == 1 and not block_size(node)


def block_size(node: ir.Node) -> int:
    return int(nodes.attribute(node, "block_size", 0))


def axis(node: ir.Node) -> int | None:
    return parameters.axis_of(node, 1)


def has_constant_parameters(node: ir.Node) -> bool:
    return all(map(values.is_constant, nodes.present(node)[1:]))


def is_weight(value: ir.Value | None) -> bool:
    """Whether the value is a constant, or the DQ of one."""
    dq = dq_of(value)
    return values.is_constant(value) or (dq is not None and all(map(values.is_constant, nodes.present(dq))))


def grid(node: ir.Node | None) -> Grid | None:
    """An absent zero point is 0 of the integer type."""
    if node is None or nodes.op(node) not in families.QDQ or not is_per_tensor(node):
        return None
    scale = values.scalar(node.inputs[1])
    kind = integer_type(node)
    scale_type = values.dtype(node.inputs[1])
    zero = 0 if (given := nodes.operand(node, 2)) is None else values.scalar(given)
    if scale is None or zero is None or kind is None or scale_type is None or not kind.is_integer():
        return None
    real_type = values.dtype(node.inputs[0] if is_q(node) else node.outputs[0])
    if real_type not in (None, scale_type) or nodes.attribute(node, "precision", 0) not in (0, scale_type):
        return None
    return Grid(float(scale), int(zero), kind, scale_type)


def sound_grid(node: ir.Node | None) -> Grid | None:
    found = grid(node)
    return found if found is not None and found.round_trips else None


def fault(node: ir.Node) -> str | None:
    """What is malformed about the node's parameters. Rewrites leave such a node as it is."""
    if (scale := values.array(nodes.operand(node, 1))) is None:
        return None
    scale = scale.astype(np.float64)
    if not np.isfinite(scale).all():
        return "its scale is NaN or infinite"
    if (scale <= 0).any():
        return "its scale is zero" if (scale == 0).any() else "its scale is negative"
    zero = values.static_shape(nodes.operand(node, 2))
    if zero is not None and math.prod(zero) != scale.size:
        return f"it has {scale.size} scales and {math.prod(zero)} zero points"
    if is_per_tensor(node) or (dims := values.dims(node.inputs[0])) is None:
        return None
    if (along := axis(node)) is None or scale.ndim != (len(dims) if block_size(node) else 1):
        return f"its axis or its scales do not fit a tensor of rank {len(dims)}"
    count = scale.shape[along if block_size(node) else 0]
    length = dims[along]
    if isinstance(length, int) and count != -(-length // (block_size(node) or 1)):
        return f"it has {count} scales for an axis of length {length}"
    return None


def spread(parameter: Array, shape: tuple[int, ...], along: int, block: int) -> Array:
    """A scale or zero point, shaped to broadcast against the data."""
    if block:
        return np.repeat(parameter, block, along).take(range(shape[along]), along)
    if parameter.size == 1:
        return parameter.reshape(())
    return parameter.reshape([-1 if index == along else 1 for index in range(len(shape))])


def dequantize(editor: Editor, x: ir.Value, on: Grid, domain: str = "") -> ir.Value:
    return editor.op(f"{domain}:DequantizeLinear", x, *on.operands(editor))


def quantize(editor: Editor, x: ir.Value, on: Grid, domain: str = "") -> ir.Value:
    return editor.op(f"{domain}:QuantizeLinear", x, *on.operands(editor))


def snapped(editor: Editor, x: ir.Value, on: Grid, domain: str = "") -> ir.Value:
    """Q and then DQ."""
    return dequantize(editor, quantize(editor, x, on, domain), on, domain)


def zero_point(editor: Editor, node: ir.Node) -> ir.Value:
    """The node's zero point, made explicit and typed if it is absent."""
    if (given := nodes.operand(node, 2)) is not None:
        return given
    kind = integer_type(node)
    assert kind is not None
    return editor.constant(np.zeros(values.known_shape(node.inputs[1]), kind.numpy()))


def makes_redundant(q: ir.Node, activation: ir.Node) -> bool:
    """Whether Q's saturation already does the work of the Relu or Clip before it."""
    on = sound_grid(q)
    bounds = parameters.clip_bounds(activation)
    if on is None or bounds is None:
        return False
    return on.quantized(bounds[0]) <= on.limits[0] and on.quantized(bounds[1]) >= on.limits[1]
