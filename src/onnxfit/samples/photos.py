"""Turns photos into the frames that a model with a uint8 image input takes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from onnxfit.camera.adapters import Adapter
from onnxfit.camera.frames import COLOURS, Yuv, height_of
from onnxfit.errors import UsageError
from onnxfit.runtime.base import Feeds
from onnxfit.samples.fitting import Input

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_OTHERWISE = "or prepare the samples yourself, and save each as an .npz file"


@dataclass(frozen=True)
class Frames:
    """How the model takes a photo. `size` is a width and a height, or None where any will do."""

    name: str
    batch: int
    channels: int
    channel_axis: int
    size: tuple[int, int] | None
    bgr: bool = False
    yuv: Yuv | None = None

    @staticmethod
    def of(inputs: Mapping[str, Input], adapters: Sequence[Adapter]) -> Frames:
        """Only bytes are known to be pixels. A float input may want them on any scale.

        `adapters` are those that the model records. They give the format of its frames.
        """
        needed = {name: wanted for name, wanted in inputs.items() if wanted.is_needed}
        if len(needed) != 1:
            raise UsageError(f"a photo feeds one input, and the model has {len(needed)}; save samples as .npz files")
        ((name, wanted),) = needed.items()
        if wanted.kind is None or wanted.kind.name != "UINT8":
            raise UsageError(
                f"photos do not say how input '{name}' is scaled; add --input-type uint8 with the --mean and --std "
                f"that the model was trained with, {_OTHERWISE}"
            )
        dims = list(wanted.dims or ())
        adapted = [adapter for adapter in adapters if adapter.name == name and not adapter.is_output]
        if (yuv := next((adapter.yuv for adapter in adapted if adapter.yuv), None)) and len(dims) == 3:
            batch, rows, width = dims
            dims = [batch, height_of(rows) if isinstance(rows, int) else rows, width, COLOURS]
        axes = [axis for axis in (1, 3) if len(dims) == 4 and dims[axis] in _MODES]
        if len(axes) != 1:
            raise UsageError(
                f"input '{name}' is {wanted.declared}, which is no batch of grey, RGB or RGBA images; "
                f"give its lengths with --input-shape, {_OTHERWISE}"
            )
        channels = dims.pop(axes[0])
        batch, height, width = dims
        assert isinstance(channels, int)
        if isinstance(height, int) != isinstance(width, int):
            raise UsageError(f"input '{name}' has one open side; give both with --input-shape, {_OTHERWISE}")
        size = (width, height) if isinstance(width, int) and isinstance(height, int) else None
        bgr = any(adapter.bgr for adapter in adapted)
        return Frames(name, batch if isinstance(batch, int) else 1, channels, axes[0], size, bgr, yuv)

    def read(self, path: Path) -> Feeds:
        """Upright, scaled to cover the frame, and cropped around the centre."""
        try:
            from PIL import Image, ImageOps
        except ImportError as error:
            raise UsageError(f"reading photos needs Pillow; run 'pip install pillow', {_OTHERWISE}") from error
        try:
            with Image.open(path) as stored:
                if stored.mode.startswith(("I", "F")):  # Pillow would clip these to white
                    raise UsageError(f"{path} has more than 8 bits for a pixel; convert it, {_OTHERWISE}")
                photo = ImageOps.exif_transpose(stored).convert(_MODES[self.channels])
        except (OSError, SyntaxError, Image.DecompressionBombError) as error:
            raise UsageError(f"cannot read {path}: {error}; repair or remove it") from error
        pixels = np.atleast_3d(np.asarray(photo if self.size is None else ImageOps.fit(photo, self.size)))
        if self.yuv is not None:
            return {self.name: self.yuv.encode(np.stack([pixels] * self.batch))}
        if self.bgr and self.channels > 1:
            pixels = pixels[..., [2, 1, 0, 3][: self.channels]]
        return {self.name: np.ascontiguousarray(np.moveaxis(np.stack([pixels] * self.batch), 3, self.channel_axis))}
