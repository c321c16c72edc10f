"""Output dims of the common ops, as ONNX Runtime computes them.

onnx's own inference is slower per node and forgets how dynamic lengths relate. A rule returns
None for an unknown rank or length, and raises ValueError for a node that could not run.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from onnxfit.graph import dims as symbolic
from onnxfit.graph import nodes, values
from onnxfit.graph.dims import Dim, Dims
from onnxfit.ops import families, parameters, permutations, windows

Partial: TypeAlias = Sequence[Dim | None] | None


def broadcast(shapes: Sequence[Sequence[Dim | None] | None]) -> Partial:
    if any(shape is None for shape in shapes):
        return None
    known = [shape for shape in shapes if shape is not None]
    result: list[Dim | None] = []
    for axis in range(-max(map(len, known)), 0):
        lengths = list(dict.fromkeys(s[axis] for s in known if len(s) >= -axis and s[axis] != 1))
        fixed = [length for length in lengths if isinstance(length, int)]
        if len(fixed) > 1:
            raise ValueError("the shapes do not broadcast")
        if fixed or len(lengths) < 2:
            result.append((fixed or lengths or [1])[0])
        elif None in lengths:
            result.append(None)
        else:
            result.append(symbolic.opaque("broadcast", *sorted(filter(None, lengths), key=repr)))
    return result


def shape_operand(value: ir.Value | None) -> list[Dim | None] | None:
    """The elements of a tensor that holds a shape."""
    if (elements := values.contents(value)) is not None:
        return list(elements.reshape(-1))
    shape = values.static_shape(value)
    return [None] * shape[0] if shape is not None and len(shape) == 1 and shape[0] <= 64 else None


def _input(node: ir.Node, index: int = 0) -> Dims | None:
    return values.dims(nodes.required(node, index))


def _transpose(node: ir.Node) -> Partial:
    if (perm := permutations.perm_of(node)) is None:
        return None
    if (x := _input(node)) is not None and len(x) != len(perm):
        raise ValueError("perm does not fit the rank")
    return permutations.permuted(x or [None] * len(perm), perm)


def _reshape(node: ir.Node) -> Partial:
    if (target := shape_operand(node.inputs[1])) is None:
        return None
    x = _input(node)
    if not nodes.attribute(node, "allowzero", 0):
        target = [(x[axis] if x is not None else None) if d == 0 else d for axis, d in enumerate(target)]
    target = [d if not isinstance(d, symbolic.Symbol) or symbolic.never_negative(d) else None for d in target]
    free = [axis for axis, d in enumerate(target) if d is None or d == -1]
    others = symbolic.product(d for d in target if d is not None and d != -1)
    total = None if x is None else symbolic.product(x)
    if total is not None and len(free) == 1:
        target[free[0]] = symbolic.quotient(total, others)
        if target[free[0]] is None and isinstance(total, int) and isinstance(others, int):
            raise ValueError("the element count does not divide")
    elif not free and isinstance(total, int) and isinstance(others, int) and total != others:
        raise ValueError("the element count changes")
    return [None if d == -1 else d for d in target]


def _flatten(node: ir.Node) -> Partial:
    if (x := _input(node)) is None:
        return [None, None]
    axis = nodes.attribute(node, "axis", 1)
    return [symbolic.product(x[:axis]), symbolic.product(x[axis:])]


def _squeeze(node: ir.Node) -> Partial:
    x, axes = _input(node), parameters.listed(node, "axes", 1)
    if x is None or axes is None:
        return None
    if not axes:
        sure = nodes.operand(node, 1) is None and values.static_shape(node.inputs[0]) is not None
        return [d for d in x if d != 1] if sure else None
    dropped = parameters.positive(axes, len(x))
    if any(isinstance(x[axis], int) and x[axis] != 1 for axis in dropped):
        raise ValueError("a squeezed axis is longer than 1")
    return [d for axis, d in enumerate(x) if axis not in dropped]


def _unsqueeze(node: ir.Node) -> Partial:
    x, axes = _input(node), parameters.listed(node, "axes", 1)
    if x is None or axes is None:
        return None
    result = list(x)
    for axis in sorted(parameters.positive(axes, len(x) + len(axes))):
        result.insert(axis, 1)
    return result


def _concat(node: ir.Node) -> Partial:
    shapes = [values.dims(value) for value in nodes.present(node)]
    if not (known := [shape for shape in shapes if shape is not None]):
        return None
    if len(set(map(len, known))) > 1:
        raise ValueError("the ranks differ")
    (axis,) = parameters.positive([nodes.attribute(node, "axis")], len(known[0]))
    filled = [shape for shape in known if 0 not in shape] or known  # the runtime skips empty inputs
    result: list[Dim | None] = [next((d for d in c if isinstance(d, int)), c[0]) for c in zip(*filled)]
    result[axis] = sum(shape[axis] for shape in known) if len(known) == len(shapes) else None
    return result


def split_sizes(node: ir.Node) -> list[Dim | None] | None:
    x, axis, count = _input(node), parameters.axis_of(node), len(node.outputs)
    if x is None or axis is None:
        return None
    if (given := nodes.attribute(node, "split")) is not None:
        return list(given)
    if (sizes := nodes.operand(node, 1)) is not None:
        return shape_operand(sizes)
    if isinstance(length := x[axis], int):
        each = -(-length // count)
        return [max(0, min(each, length - each * index)) for index in range(count)]
    return [symbolic.quotient(length, count)] * count


def split(node: ir.Node) -> list[Partial]:
    x, axis = _input(node), parameters.axis_of(node)
    if x is None or axis is None:
        return [None] * len(node.outputs)
    return [[*x[:axis], size, *x[axis + 1 :]] for size in split_sizes(node) or [None] * len(node.outputs)]


def _slice(node: ir.Node) -> Partial:
    if (x := _input(node)) is None:
        return None
    if (spans := parameters.slice_spans(node)) is not None:
        return [_sliced(d, spans[axis]) if axis in spans else d for axis, d in enumerate(x)]
    starts, ends = (shape_operand(nodes.operand(node, index)) for index in (1, 2))
    axes, steps = parameters.listed(node, "axes", 3), parameters.listed(node, "steps", 4)
    if axes is None or starts is None or ends is None:
        return [None] * len(x)
    result: list[Dim | None] = list(x)
    for index, axis in enumerate(parameters.positive(axes or range(len(starts)), len(x))):
        start, end, plain = starts[index], ends[index], steps is not None and set(steps) <= {1}
        result[axis] = None
        if plain and start is not None and end is not None:
            inside = all(map(symbolic.never_negative, (start, end - start, x[axis] - end)))
            result[axis] = end - start if inside else symbolic.opaque("slice", x[axis], start, end)
    return result


def _sliced(length: Dim, span: parameters.Span) -> Dim:
    if isinstance(length, int):
        return len(span.indices(length))
    if span.step == 1:
        start = span.start if span.start >= 0 else length + span.start
        end = length if span.is_open_ended else span.end if span.end >= 0 else length + span.end
        if all(map(symbolic.never_negative, (start, end - start, length - end))):
            return end - start
    return symbolic.opaque("slice", length, span.start, span.end, span.step)


def _gather(node: ir.Node) -> Partial:
    x, indices, axis = _input(node), _input(node, 1), parameters.axis_of(node)
    return None if x is None or indices is None or axis is None else [*x[:axis], *indices, *x[axis + 1 :]]


def _pad(node: ir.Node) -> Partial:
    if (x := _input(node)) is None:
        return None
    if (widths := parameters.pad_widths(node)) is not None:
        return [d + before + after for d, (before, after) in zip(x, widths, strict=True)]
    pads = values.contents(nodes.operand(node, 1))
    if pads is None or nodes.operand(node, 3) is not None:
        return [None] * len(x)
    return [d + pads[axis] + pads[axis + len(x)] for axis, d in enumerate(x)]


def _reduce(node: ir.Node) -> Partial:
    x, axes, keep = _input(node), parameters.reduced_axes(node), nodes.attribute(node, "keepdims", 1)
    if x is None or axes is None:
        return [None] * len(x) if x is not None and keep else None
    return [1 if axis in axes else d for axis, d in enumerate(x) if keep or axis not in axes]


def _matmul(node: ir.Node) -> Partial:
    a, b = _input(node), _input(node, 3 if nodes.op(node) == "QLinearMatMul" else 1)
    if not a or not b or (batch := broadcast([a[:-2], b[:-2]])) is None:
        return None
    return [*batch, *a[-2:-1], *(b[-1:] if len(b) > 1 else ())]


def _gemm(node: ir.Node) -> Partial:
    a, b = _input(node), _input(node, 1 if nodes.op(node) == "Gemm" else 3)
    return [
        a[1 if nodes.attribute(node, "transA") else 0] if a else None,
        b[0 if nodes.attribute(node, "transB") else 1] if b else None,
    ]


def _windowed(node: ir.Node) -> Partial:
    x, kernel, op = _input(node), windows.kernel_shape(node), nodes.op(node)
    if x is None or kernel is None:
        return None if kernel is None else [None] * (len(kernel) + 2)
    if len(x) != len(kernel) + 2:
        raise ValueError("the kernel does not fit the rank")
    channels: Dim | None = x[1]
    if op not in families.POOL:
        weight, group = values.dims(windows.weight_of(node)), nodes.attribute(node, "group", 1)
        channels = None if weight is None else weight[1] * group if op == "ConvTranspose" else weight[0]
    return [x[0], channels, *_spatial(node, x[2:])]


def _spatial(node: ir.Node, lengths: Dims) -> list[Dim | None]:
    resolved, ceil = windows.windows(node), bool(nodes.attribute(node, "ceil_mode", 0))
    if nodes.op(node) == "ConvTranspose":
        if resolved is None:
            return [None] * len(lengths)
        extras = nodes.attribute(node, "output_padding") or [0] * len(lengths)
        return [
            (length - 1) * w.stride + (w.size + extra - w.pad_before - w.pad_after)
            for length, w, extra in zip(lengths, resolved, extras)
        ]
    if resolved is None:
        strides = nodes.attribute(node, "strides") or [1] * len(lengths)
        sure = nodes.op(node) in families.CONVOLUTION
        return [(length + (s - 1)) // s if sure else None for length, s in zip(lengths, strides)]
    result: list[Dim | None] = []
    for length, window in zip(lengths, resolved):
        count = window.output_length(length, ceil)
        if not isinstance(count, int) or not isinstance(length, int):
            result.append(None if ceil and window.stride > 1 else count)
        elif length + window.pad_before + window.pad_after < window.size:
            result.append(1 if ceil and count == 1 else None)
        elif ceil and window.starts_outside(count - 1, length):
            # The runtime drops a window that starts in the padding; the standard agrees from opset 22.
            result.append(count - 1 if nodes.opset(node) >= 22 else None)
        else:
            result.append(count)
    return result


def _resize(node: ir.Node) -> Partial:
    if (x := _input(node)) is None:
        return None
    _, sizes_at = parameters.resize_operands(node)
    sizes = None if sizes_at is None else nodes.operand(node, sizes_at)
    if sizes is not None and values.static_shape(sizes) != (0,):
        axes = parameters.positive(nodes.attribute(node, "axes", range(len(x))), len(x))
        stretches = nodes.attribute(node, "keep_aspect_ratio_policy", "stretch") == "stretch"
        by_axis = dict(zip(axes, (stretches and shape_operand(sizes)) or [None] * len(axes)))
        return [by_axis.get(axis, d) for axis, d in enumerate(x)]
    scales = parameters.resize_scales(node)
    if scales is None or nodes.attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize":
        return [None] * len(x)
    return [_scaled(length, scale) for length, scale in zip(x, scales)]


def _scaled(length: Dim, scale: float) -> Dim | None:
    if scale.is_integer():
        return length * int(scale)
    # Runtimes multiply in float32 and the checker in float64; only an agreed length is known.
    if isinstance(length, int) and int(length * scale) == int(np.float32(length) * np.float32(scale)):
        return int(length * scale)
    return None


def _block_rearrangement(node: ir.Node) -> Partial:
    if (x := _input(node)) is None:
        return [None] * 4
    (batch, channels, height, width), block = x, nodes.attribute(node, "blocksize")
    if nodes.op(node) == "DepthToSpace":
        return [batch, channels // block**2, height * block, width * block]
    return [batch, channels * block**2, height // block, width // block]


def _tile(node: ir.Node) -> Partial:
    if (x := _input(node)) is None:
        return None
    return [None if n is None else d * n for d, n in zip(x, shape_operand(node.inputs[1]) or [None] * len(x))]


def _range(node: ir.Node) -> Partial:
    start, limit, step = (values.contents(value) for value in node.inputs)
    if start is None or limit is None or step is None or step.item() != 1:
        return [None]
    length = limit.item() - start.item()
    return [length if symbolic.never_negative(length) else None]


def _shape(node: ir.Node) -> Partial:
    x = _input(node)
    return [None if x is None else len(x[nodes.attribute(node, "start") : nodes.attribute(node, "end")])]


def _quantized_binary(node: ir.Node) -> Partial:
    return broadcast([_input(node), _input(node, 3)])


_SAME_AS_INPUT = (
    families.UNARY
    | families.QDQ
    | families.SOFTMAX
    | {"BatchNormalization", "InstanceNormalization", "LayerNormalization", "LRN", "CumSum", "ScatterND"}
    | {f"com.microsoft:QLinear{op}" for op in ("Sigmoid", "LeakyRelu", "Softmax")}
)

# For the first output.
RULES: dict[str, Callable[[ir.Node], Partial]] = {
    **dict.fromkeys(_SAME_AS_INPUT, _input),
    **dict.fromkeys(families.BROADCASTING, lambda node: broadcast([values.dims(v) for v in node.inputs])),
    **dict.fromkeys(families.REDUCE | families.ARG_REDUCE | families.GLOBAL_POOL, _reduce),
    **dict.fromkeys(families.CONVOLUTION | families.POOL | {"ConvTranspose"}, _windowed),
    **dict.fromkeys(families.RESIZE, _resize),
    **dict.fromkeys(("MatMul", "MatMulInteger", "QLinearMatMul"), _matmul),
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth"), _block_rearrangement),
    **dict.fromkeys(("com.microsoft:QLinearAdd", "com.microsoft:QLinearMul"), _quantized_binary),
    "Concat": _concat,
    "ConstantOfShape": lambda node: shape_operand(node.inputs[0]),
    "Expand": lambda node: broadcast([_input(node), shape_operand(node.inputs[1])]),
    "Flatten": _flatten,
    "Gather": _gather,
    "GatherElements": lambda node: _input(node, 1),
    "Gemm": _gemm,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Shape": _shape,
    "Size": lambda node: (),
    "Slice": _slice,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
}
