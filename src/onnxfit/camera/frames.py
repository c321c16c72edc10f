"""The formats that cameras and canvases deliver, and how each becomes three colour channels.

NV12 is a plane of luma, and below it half as many rows of U and V in pairs, one pair for each 2x2 block. NV21 has
V first.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxfit.camera.framing import Framing
from onnxfit.errors import UsageError
from onnxfit.graph import values
from onnxfit.graph.tensors import Array
from onnxfit.ops import permutations
from onnxfit.rewrite import build
from onnxfit.rewrite.editor import Editor

RGB = "rgb"
RGBA = "rgba"
NV12 = "nv12"
NV21 = "nv21"
PLANAR = (NV12, NV21)
COLOURS = 3
WHITE = 255
BLOCK = 2

BT601 = "bt601"
LIMITED = "limited"
# The shares of red and blue in luma.
_SHARES = {BT601: (0.299, 0.114), "bt709": (0.2126, 0.0722)}
# The luma of black, and the steps that luma and chroma span.
_LEVELS = {LIMITED: (16, 219, 224), "full": (0, WHITE, WHITE)}
_NO_COLOUR = 128


def check(frame: str, image: ir.Value, channel_axis: int, *, is_resized: bool) -> None:
    known = values.dims(image)
    if known is None or known[channel_axis] != COLOURS:
        raise UsageError(f"--input-format {frame} needs 3 channels, but input '{image.name}' has shape {image.shape}")
    sides = [length for axis, length in enumerate(known) if axis not in (0, channel_axis)]
    is_even = len(sides) == 2 and all(isinstance(side, int) and side % BLOCK == 0 for side in sides)
    if frame in PLANAR and not is_even and not is_resized:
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


def height_of(rows: int) -> int:
    """Of the picture in a planar frame with this many rows."""
    return rows * 2 // 3


def as_bytes(pixels: Array) -> Array:
    return np.asarray(np.clip(np.rint(pixels), 0, WHITE), np.uint8)


@dataclass(frozen=True)
class Yuv:
    """Reads planar frames as pictures with their channels first. `decode` and `write` do the same."""

    frame: str
    matrix: str
    levels: str
    framing: Framing | None

    @property
    def _to_rgb(self) -> Array:
        red, blue = _SHARES[self.matrix]
        green = 1 - red - blue
        from_u = np.array([0, -blue / green, 1]) * 2 * (1 - blue)
        from_v = np.array([1, -red / green, 0]) * 2 * (1 - red)
        _, luma_steps, chroma_steps = _LEVELS[self.levels]
        chroma = [from_u, from_v] if self.frame == NV12 else [from_v, from_u]
        return WHITE * np.stack([np.ones(COLOURS) / luma_steps, *(part / chroma_steps for part in chroma)], 1)

    @property
    def _bias(self) -> Array:
        return np.asarray(-self._to_rgb @ [_LEVELS[self.levels][0], _NO_COLOUR, _NO_COLOUR])

    def encode(self, pictures: Array) -> Array:
        """The frames that a camera would give for RGB pictures, which have their channels last."""
        batch, height, width, _ = pictures.shape
        planes = (pictures - self._bias) @ np.linalg.inv(self._to_rgb).T
        blocks = planes[..., 1:].reshape(batch, height // BLOCK, BLOCK, width // BLOCK, BLOCK, 2)
        pairs = blocks.mean((2, 4)).reshape(batch, height // BLOCK, width)
        return as_bytes(np.concatenate([planes[..., 0], pairs], 1))

    def decode(self, frames: Array) -> Array:
        batch, rows, width = frames.shape
        height = height_of(rows)
        luma = frames[:, :height, :, None]
        pairs = frames[:, height:].reshape(batch, height // BLOCK, width // BLOCK, 2)
        if self.framing is None:
            pairs = pairs.repeat(BLOCK, 1).repeat(BLOCK, 2)
        else:
            luma = np.moveaxis(self.framing.resized(np.moveaxis(luma, -1, 1), 2), 1, -1)
            pairs = self.framing.resized(pairs, 1, BLOCK)
        image = np.concatenate([luma, pairs], -1) @ self._to_rgb.T + self._bias
        return np.asarray(np.moveaxis(np.clip(image, 0, WHITE), -1, 1))

    def write(self, editor: Editor, frames: ir.Value, real: ir.DataType) -> ir.Value:
        _, rows, width = values.nominal_shape(frames)
        height = height_of(rows)
        if self.framing is None or self.framing.as_floats:  # TensorRT and others take uint8 only straight into a Cast
            frames = build.cast(editor, frames, real)
        luma, pairs = build.split(editor, frames, 1, [height, height // BLOCK])
        luma = build.unsqueeze(editor, luma, [1])
        pairs = editor.op("Reshape", pairs, editor.integers([0, height // BLOCK, width // BLOCK, 2]))
        if self.framing is not None:
            luma = build.cast(editor, self.framing.write_resize(editor, luma, 2), real)
            pairs = build.cast(editor, self.framing.write_resize(editor, pairs, 1, BLOCK), real)
        planes = build.transpose(editor, pairs, permutations.to_channels_first(4))
        # Unless they were resized, the outputs for each colour are the pixels of a block.
        pixels = BLOCK**2 if self.framing is None else 1
        weights = editor.constant_like(luma, np.tile(self._to_rgb[:, 1:], (pixels, 1))[:, :, None, None])
        colour = editor.op("Conv", planes, weights, editor.constant_like(luma, np.tile(self._bias, pixels)))
        if self.framing is None:
            colour = editor.op("DepthToSpace", colour, blocksize=BLOCK)
        grey = editor.op("Mul", luma, editor.constant_like(luma, self._to_rgb[0, 0]))
        return build.clip(editor, editor.op("Add", grey, colour), 0, WHITE)
