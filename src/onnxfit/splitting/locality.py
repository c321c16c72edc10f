"""Which ops are local along an axis, and how far along it each one reads."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

import onnx_ir as ir

from onnxfit.graph import dims as symbolic
from onnxfit.graph import nodes, values
from onnxfit.ops import families, parameters, permutations, windows
from onnxfit.ops.windows import Window
from onnxfit.qdq import quantization
from onnxfit.shapes import infer


class Border(enum.Enum):
    """What can stand in for the rows outside the image."""

    UNREAD = enum.auto()
    ZERO = enum.auto()
    EDGE = enum.auto()
    NOTHING = enum.auto()  # only the op's own padding is right


@dataclass(frozen=True)
class Reach:
    """How output rows depend on input rows. If `upward`, each input row writes the window."""

    window: Window = Window(1, 1, 0, 0)  # noqa: RUF009
    upward: bool = False
    border: Border = Border.UNREAD

    @property
    def scale(self) -> Fraction:
        return Fraction(self.window.stride) if self.upward else Fraction(1, self.window.stride)

    def rows_read(self, written: range) -> range:
        """Not clipped to the image."""
        if not self.upward:
            return self.window.rows_read(written)
        stride, pad = self.window.stride, self.window.pad_before
        first = -((max(self.window.size, stride) - 1 - pad - written.start) // stride)
        return range(first, (written.stop - 1 + pad) // stride + 1)

    def lag(self, input_lag: int) -> int:
        """How many rows the output trails by, when the input arrives this many rows late."""
        size, stride, pad = self.window.size, self.window.stride, self.window.pad_before
        return max(0, input_lag * stride + pad if self.upward else -((pad - size - input_lag) // stride) - 1)


POINTWISE = Reach()


@dataclass(frozen=True)
class Local:
    """`inputs` gives the axis of each input that is cut; the others are needed whole."""

    inputs: dict[int, int]
    output_axis: int
    reach: Reach = POINTWISE


def locality(node: ir.Node, output_axis: int) -> Local | None:
    """None if a row of the output depends on more than a few rows of the inputs."""
    rule = _RULES.get(nodes.op(node))
    if rule is None or not infer.is_sound(node) or any(values.dims(v) is None for v in nodes.present(node)):
        return None
    return rule(node, output_axis)


def _rank(node: ir.Node) -> int:
    return values.rank(node.outputs[0]) or 0


def _first_input(node: ir.Node, axis: int, unless: bool = False) -> Local | None:
    return None if unless else Local({0: axis}, axis)


def _broadcasting(node: ir.Node, axis: int, positions: tuple[int, ...] = ()) -> Local | None:
    cut = {}
    for index in positions or range(len(node.inputs)):
        known = values.dims(node.inputs[index]) or ()
        own = axis - (_rank(node) - len(known))
        if own >= 0 and known[own] != 1:
            cut[index] = own
    return Local(cut, axis) if cut else None


def _quantization(node: ir.Node, axis: int) -> Local | None:
    uniform = quantization.is_per_tensor(node) or (
        quantization.axis(node) != axis and not quantization.block_size(node)
    )
    return _first_input(node, axis, unless=not uniform)


def _concat(node: ir.Node, axis: int) -> Local | None:
    return None if parameters.axis_of(node) == axis else Local(dict.fromkeys(range(len(node.inputs)), axis), axis)


def _windowed(node: ir.Node, axis: int) -> Local | None:
    op, resolved = nodes.op(node), windows.windows(node)
    if axis == 1 or resolved is None or len(nodes.results(node)) > 1:
        return None
    if axis == 0:
        return Local({0: 0}, 0)
    window, border = resolved[axis - 2], Border.ZERO
    length, count = ((values.dims(value) or ())[axis] for value in (node.inputs[0], node.outputs[0]))
    if not isinstance(length, int) or not isinstance(count, int):
        return None
    read = Reach(window, op == "ConvTranspose").rows_read(range(count))
    if read.start >= 0 and read.stop <= length:
        border = Border.UNREAD
    elif op == "MaxPool":
        border = Border.EDGE if set(nodes.attribute(node, "dilations", [1])) == {1} else Border.NOTHING
    elif op == "AveragePool":
        counts_all = nodes.attribute(node, "count_include_pad") and read.stop <= length + window.pad_after
        border = Border.ZERO if counts_all else Border.NOTHING
    return Local({0: axis}, axis, Reach(window, op == "ConvTranspose", border))


def _pad(node: ir.Node, axis: int) -> Local | None:
    widths, mode = parameters.pad_widths(node), nodes.attribute(node, "mode", "constant")
    if widths is None or (mode != "constant" and min(widths[axis]) < 0) or (mode == "wrap" and any(widths[axis])):
        return None
    border = Border.ZERO if parameters.pad_fill(node) == 0 else Border.NOTHING
    return Local(
        {0: axis},
        axis,
        Reach(Window(1, 1, *widths[axis]), border=border if max(widths[axis]) > 0 else Border.UNREAD),
    )


def _resize(node: ir.Node, axis: int) -> Local | None:
    scales = parameters.resize_scales(node)
    coordinates = nodes.attribute(node, "coordinate_transformation_mode", "half_pixel")
    # Only such factors give the same lengths when they are written as float32 scales.
    if scales is None or not all(s.is_integer() or math.log2(s).is_integer() for s in scales):
        return None
    if nodes.attribute(node, "antialias") or coordinates.startswith("tf_") or nodes.attribute(node, "exclude_outside"):
        return None
    mode, factor = nodes.attribute(node, "mode", "nearest"), scales[axis]
    if factor == 1:
        return Local({0: axis}, axis)
    if coordinates not in ("half_pixel", "asymmetric", "pytorch_half_pixel"):
        return None
    if factor < 1:
        step, length = round(1 / factor), (values.dims(node.inputs[0]) or ())[axis]
        fits = (
            isinstance(length, int) and length % step == 0 and mode != "cubic" and coordinates != "pytorch_half_pixel"
        )
        return Local({0: axis}, axis, Reach(Window(step, step, 0, 0))) if fits else None
    rounding = nodes.attribute(node, "nearest_mode", "round_prefer_floor")
    repeats = nodes.opset(node) < 11 or (rounding == "floor" if coordinates == "asymmetric" else "round" in rounding)
    halo, step = 0 if mode == "nearest" and repeats else 2 if mode == "cubic" else 1, int(factor)
    window = Window((2 * halo + 1) * step, step, halo * step, halo * step)
    return Local({0: axis}, axis, Reach(window, True, Border.EDGE if halo else Border.UNREAD))


def _blocks(node: ir.Node, axis: int) -> Local | None:
    if axis < 2:
        return _first_input(node, axis, unless=axis == 1)
    size = nodes.attribute(node, "blocksize")
    return Local({0: axis}, axis, Reach(Window(size, size, 0, 0), nodes.op(node) == "DepthToSpace"))


def _reduction(node: ir.Node, axis: int) -> Local | None:
    if (reduced := parameters.reduced_axes(node)) is None:
        return None
    if nodes.attribute(node, "keepdims", 1):
        return _first_input(node, axis, unless=axis in reduced)
    return Local({0: [a for a in range(_rank(node) + len(reduced)) if a not in reduced][axis]}, axis)


def _transpose(node: ir.Node, axis: int) -> Local | None:
    return None if (perm := permutations.perm_of(node)) is None else Local({0: perm[axis]}, axis)


def _reshaping(node: ir.Node, axis: int) -> Local | None:
    """The axis has to come through whole, with the same elements before it."""
    before, after = values.dims(node.inputs[0]) or (), values.dims(node.outputs[0]) or ()
    for own, length in enumerate(before):
        if length == after[axis] and symbolic.product(before[:own]) == symbolic.product(after[:axis]):
            return Local({0: own}, axis)
    return None


def _matmul(node: ir.Node, axis: int) -> Local | None:
    is_layer = values.rank(node.inputs[1]) == 2 and not nodes.attribute(node, "transA")
    per_row_bias = values.rank(nodes.operand(node, 2)) == 2
    return _first_input(node, axis, unless=not is_layer or per_row_bias or axis == _rank(node) - 1)


def _layer_norm(node: ir.Node, axis: int) -> Local | None:
    first = parameters.axis_of(node, -1) or 0
    spans_rows = any((values.rank(value) or 0) > _rank(node) - first for value in nodes.present(node)[1:])
    return _first_input(node, axis, unless=axis >= first or spans_rows or len(nodes.results(node)) > 1)


_RULES: dict[str, Callable[[ir.Node, int], Local | None]] = {
    **dict.fromkeys(families.UNARY | {"com.microsoft:QLinearSigmoid", "com.microsoft:QLinearLeakyRelu"}, _first_input),
    **dict.fromkeys(families.BROADCASTING, _broadcasting),
    **dict.fromkeys(("com.microsoft:QLinearAdd", "com.microsoft:QLinearMul"), lambda n, a: _broadcasting(n, a, (0, 3))),
    **dict.fromkeys(families.QDQ, _quantization),
    **dict.fromkeys(families.POOL | {"Conv", "ConvTranspose", "QLinearConv"}, _windowed),
    **dict.fromkeys(families.RESIZE, _resize),
    **dict.fromkeys(families.REDUCE | families.ARG_REDUCE | families.GLOBAL_POOL, _reduction),
    **dict.fromkeys(families.RESHAPING, _reshaping),
    **dict.fromkeys(families.SOFTMAX, lambda n, a: _first_input(n, a, a in (parameters.softmax_axes(n) or [a]))),
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth"), _blocks),
    **dict.fromkeys(("MatMul", "Gemm"), _matmul),
    "BatchNormalization": lambda n, a: _first_input(n, a, a == 1 or not parameters.is_inference_batch_norm(n)),
    "Concat": _concat,
    "Gather": lambda n, a: _first_input(n, a, parameters.axis_of(n) == a or values.rank(n.inputs[1]) != 1),
    "InstanceNormalization": lambda n, a: _first_input(n, a, a != 0),
    "LayerNormalization": _layer_norm,
    "LpNormalization": lambda n, a: _first_input(n, a, parameters.axis_of(n, -1) == a),
    "LRN": lambda n, a: _first_input(n, a, a == 1),
    "Pad": _pad,
    "Slice": lambda n, a: _first_input(n, a, a in (parameters.slice_spans(n) or [a])),
    "Split": lambda n, a: _first_input(n, a, parameters.axis_of(n) == a),
    "Transpose": _transpose,
}
