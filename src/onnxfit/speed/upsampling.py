"""Writes upsampling ops that have slow kernels as matrix products."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from onnxfit import linear
from onnxfit.analysis import measures, residency
from onnxfit.analysis.measures import HEIGHT_AXIS, WIDTH_AXIS
from onnxfit.analysis.times import SLOW_KERNELS
from onnxfit.graph import nodes, values
from onnxfit.graph.tensors import Array
from onnxfit.linear import LinearLayer
from onnxfit.ops import parameters, windows
from onnxfit.ops.parameters import Span
from onnxfit.rewrite import build
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.lengths import Lengths, Sources
from onnxfit.rewrite.optimizer import Context, Decision, Declined, NodeOptimizer, Rule, Selection, Stage
from onnxfit.rewrite.tunable import Tunable
from onnxfit.speed import infinities

_TIME = 2
# With more channels the matrix product outweighs the scattering. With fewer outputs, the unfolding of a Conv does.
_MOST_INPUTS = 128
_FEWEST_PHASES = 32
_FEWEST_ELEMENTS = 8192
_MOST_WEIGHTS = 1 << 16
_COORDINATES = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")


class FastUpsampling(Tunable, NodeOptimizer):
    """Writes a 1-D ConvTranspose as a Conv and a Transpose, and a linear Resize by an odd factor as two MatMuls."""

    name = "fast-upsampling"
    stage = Stage.FUSION
    default = False

    def rules(self) -> Mapping[str, Rule]:
        return {"ConvTranspose": _by_phases, "Resize": _by_matrices}


def _by_phases(node: ir.Node, context: Context) -> Decision:
    """Output `stride * t + phase` reads only every stride-th tap, so each phase is a Conv of the input."""
    layer = LinearLayer.of(node)
    if layer is None or not layer.is_plain or len(layer.kernel) != 1 or layer.group != 1:
        return None
    if (known := values.dims(layer.x)) is None or (resolved := windows.windows(node)) is None:
        return None
    x, inputs, outputs, size = layer.x, layer.inputs, layer.outputs, layer.taps
    (window,) = resolved
    stride = window.stride
    if window.size != size or size % stride or windows.per_axis(node, "output_padding", 0, 0):
        return Declined(node, "its kernel is dilated or is no multiple of its stride, or it pads its output")
    if stride == 1 or inputs > _MOST_INPUTS or outputs * stride < _FEWEST_PHASES or layer.is_shared:
        return None
    taps = size // stride

    def write(editor: Editor) -> ir.Value:
        by_tap = layer.weight_array().reshape(outputs, inputs, taps, stride)[:, :, ::-1]
        kernel = by_tap.transpose(0, 3, 1, 2).reshape(outputs * stride, inputs, taps)
        phases = linear.write_conv(editor, x, kernel, np.repeat(layer.bias_array(), stride), pads=[taps - 1] * 2)
        # The channels join the batch, so that the Transpose is of matrices.
        apart = editor.op("Reshape", phases, editor.integers([-1, stride, 0]))
        woven = build.transpose(editor, apart, [0, 2, 1])
        whole = [known[0], outputs, (known[_TIME] + (taps - 1)) * stride]
        signal = editor.op("Reshape", woven, Lengths(editor, Sources([x], context.opset)).vector(whole))
        span = Span(window.pad_before, -window.pad_after if window.pad_after else parameters.TO_THE_END)
        return build.slice_(editor, signal, {_TIME: span})

    return Selection.replacing(node, write)


def _by_matrices(node: ir.Node, context: Context) -> Decision:
    x = nodes.required(node)
    result = node.outputs[0]
    if not residency.is_image(x) or nodes.attribute(node, "mode") != "linear":
        return None
    scales = parameters.resize_scales(node)
    coordinates = parameters.resize_mode(node).coordinates
    if scales is None or scales[:2] != [1, 1] or min(scales) < 1 or coordinates not in _COORDINATES:
        return None
    if residency.whole_factors(node) is not None or nodes.attribute(node, "antialias"):
        return None
    height = measures.length(x, HEIGHT_AXIS)
    width = measures.length(x, WIDTH_AXIS)
    new_height = measures.length(result, HEIGHT_AXIS)
    new_width = measures.length(result, WIDTH_AXIS)
    if height is None or width is None or new_height is None or new_width is None:
        return Declined(node, "its height or width is dynamic")
    work = height + width * height / new_height
    is_small = work < SLOW_KERNELS["Resize"] / 2 and height * new_height + width * new_width <= _MOST_WEIGHTS
    if not is_small or measures.elements(result) < _FEWEST_ELEMENTS:
        return None
    if x in infinities.tensors(context.model):
        return Declined(node, infinities.REASON)

    def write(editor: Editor) -> ir.Value:
        across = np.ascontiguousarray(_interpolation(width, new_width, scales[WIDTH_AXIS], coordinates).T)
        down = _interpolation(height, new_height, scales[HEIGHT_AXIS], coordinates)
        return editor.op("MatMul", editor.constant(down), editor.op("MatMul", x, editor.constant(across)))

    return Selection.replacing(node, write)


def _interpolation(length: int, new_length: int, scale: float, coordinates: str) -> Array:
    """[new position, old position]"""
    written = np.arange(new_length)
    if coordinates == "align_corners":
        read = written * (length - 1) / max(1, new_length - 1)
    else:
        centre = 0 if coordinates == "asymmetric" else 0.5
        read = (written + centre) / scale - centre
    distance = np.abs(np.clip(read, 0, length - 1)[:, None] - np.arange(length))
    return np.asarray(np.maximum(0, 1 - distance), np.float32)
