"""The formats that cameras and canvases deliver, and how each becomes three colour channels.

NV12 is a plane of luma, and below it half as many rows of U and V in pairs, one pair for each 2x2 block. NV21 has
V first. Both are read as BT.601 with video range, as OpenCV reads them.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxfit.errors import UsageError
from onnxfit.graph import values
from onnxfit.graph.tensors import Array
from onnxfit.ops import permutations
from onnxfit.ops.parameters import Span
from onnxfit.rewrite import build
from onnxfit.rewrite.editor import Editor

RGB = "rgb"
RGBA = "rgba"
NV12 = "nv12"
NV21 = "nv21"
PLANAR = (NV12, NV21)
COLOURS = 3

WHITE = 255
_YUV_ZERO = np.array([16, 128, 128])
_YUV_TO_RGB = np.array([[1.164383, 0, 1.596027], [1.164383, -0.391762, -0.812968], [1.164383, 2.017232, 0]])


def check(frame: str, image: ir.Value, channel_axis: int) -> None:
    known = values.dims(image)
    if known is None or known[channel_axis] != COLOURS:
        raise UsageError(f"--input-format {frame} needs 3 channels, but input '{image.name}' has shape {image.shape}")
    sides = [length for axis, length in enumerate(known) if axis not in (0, channel_axis)]
    if frame in PLANAR and (len(sides) != 2 or not all(isinstance(side, int) and side % 2 == 0 for side in sides)):
        raise UsageError(
            f"--input-format {frame} needs a fixed, even height and width, but input '{image.name}' has shape "
            f"{image.shape}; give them with --input-shape or --resize-input"
        )


def shape_of(frame: str, image: ir.Shape, channel_axis: int) -> ir.Shape:
    """Of the frames for an image of this shape."""
    if frame == RGBA:
        return ir.Shape([COLOURS + 1 if axis == channel_axis else length for axis, length in enumerate(image)])
    batch, height, width = (length for axis, length in enumerate(image) if axis != channel_axis)
    assert isinstance(height, int)
    return ir.Shape([batch, height * 3 // 2, width])


def _matrix(frame: str) -> Array:
    return _YUV_TO_RGB if frame == NV12 else _YUV_TO_RGB[:, [0, 2, 1]]


def decode(frame: str, frames: Array, channel_axis: int) -> Array:
    if frame == RGBA:
        return np.take(frames, range(COLOURS), channel_axis)
    batch, rows, width = frames.shape
    height = rows * 2 // 3
    chroma = frames[:, height:].reshape(batch, height // 2, width // 2, 2).repeat(2, 1).repeat(2, 2)
    pixels = np.concatenate([frames[:, :height, :, None], chroma], -1) - _YUV_ZERO
    image: Array = np.clip(pixels @ _matrix(frame).T, 0, WHITE)
    return np.moveaxis(image, -1, channel_axis)


def write(editor: Editor, frame: str, x: ir.Value, channel_axis: int) -> ir.Value:
    """The nodes that do as `decode` does, to a float tensor unless the frame is RGBA."""
    if frame == RGBA:
        return build.slice_(editor, x, {channel_axis: Span(0, COLOURS)})
    _, rows, width = values.nominal_shape(x)
    height = rows * 2 // 3
    luma, pairs = build.split(editor, x, 1, [height, height // 2])
    pairs = editor.op("Reshape", pairs, editor.integers([0, height // 2, width // 2, 2]))
    planes = build.transpose(editor, pairs, permutations.to_channels_first(4))
    matrix = _matrix(frame)
    # The four outputs for each colour are the pixels of a block.
    weights = editor.constant_like(x, np.tile(matrix[:, 1:], (4, 1))[:, :, None, None])
    bias = editor.constant_like(x, np.tile(-matrix @ _YUV_ZERO, 4))
    colour = editor.op("DepthToSpace", editor.op("Conv", planes, weights, bias), blocksize=2)
    grey = editor.op("Mul", build.unsqueeze(editor, luma, [1]), editor.constant_like(x, matrix[0, 0]))
    image = build.clip(editor, editor.op("Add", grey, colour), 0, WHITE)
    return image if channel_axis == 1 else build.transpose(editor, image, permutations.to_channels_last(4))
