"""How an image input or output was adapted to a device, and the record of that in the model's metadata."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass

import numpy as np
import onnx_ir as ir

from onnxfit import relations
from onnxfit.errors import ModelError
from onnxfit.graph.tensors import Array
from onnxfit.layout import frames
from onnxfit.ops import permutations
from onnxfit.ops.permutations import Perm
from onnxfit.relations import Relation
from onnxfit.runtime.base import Feeds, Outputs, Shapes

METADATA_KEY = "onnxfit.interface"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Adapter(Relation):
    """The new tensor is the old one transposed by `perm`. The old input is `(pixels - mean) / std`.

    `frame` is the format that the pixels arrive in.
    """

    kind = "adapter"

    name: str
    is_output: bool
    perm: Perm | None = None
    channel_axis: int = 1
    uint8: bool = False
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    bgr: bool = False
    real_type: str = "float32"
    frame: str = frames.RGB

    @property
    def converts_pixels(self) -> bool:
        return bool(self.uint8 or self.mean or self.std or self.bgr or self.frame != frames.RGB)

    def along_channels(self, numbers: Sequence[float], rank: int) -> Array:
        return np.reshape(numbers, [-1 if axis == self.channel_axis else 1 for axis in range(rank)])

    def to_old_form(self, new: Array) -> Array:
        old = new if self.perm is None else new.transpose(permutations.inverse(self.perm))
        if self.frame != frames.RGB:
            old = frames.decode(self.frame, old, self.channel_axis)
        if self.bgr:
            old = np.flip(old, self.channel_axis)
        return self.normalized(old)

    def normalized(self, old: Array) -> Array:
        """Pixels in the old layout, as the old model takes them."""
        if self.uint8 or self.mean or self.std:
            old = old.astype(self.real_type)
        if self.mean:
            old = old - self.along_channels(self.mean, old.ndim).astype(self.real_type)
        if self.std:
            old = old / self.along_channels(self.std, old.ndim).astype(self.real_type)
        return np.ascontiguousarray(old)

    def to_new_form(self, old: Array) -> Array:
        """Undoes `to_old_form`, for RGB frames."""
        if self.std:
            old = old * self.along_channels(self.std, old.ndim).astype(self.real_type)
        if self.mean:
            old = old + self.along_channels(self.mean, old.ndim).astype(self.real_type)
        if self.uint8:
            old = np.clip(np.rint(old), 0, frames.WHITE).astype(np.uint8)
        if self.bgr:
            old = np.flip(old, self.channel_axis)
        return np.ascontiguousarray(old if self.perm is None else old.transpose(self.perm))

    @property
    def changes_inputs(self) -> bool:
        return not self.is_output

    @property
    def converted(self) -> frozenset[str]:
        return frozenset({self.name})

    def old_feeds(self, feeds: Feeds) -> Feeds:
        return feeds if self.is_output else {**feeds, self.name: self.to_old_form(feeds[self.name])}

    def new_outputs(self, old: Outputs) -> Outputs:
        return {**old, self.name: self.to_new_form(old[self.name])} if self.is_output and self.name in old else old

    def new_feeds(self, sample: Feeds) -> Feeds | None:
        if self.is_output:
            return sample
        return {**sample, self.name: self.to_new_form(sample[self.name])} if self.frame == frames.RGB else None

    def new_shapes(self, shapes: Shapes) -> Shapes:
        if self.is_output or self.name not in shapes:
            return shapes
        shape = shapes[self.name]
        if self.frame == frames.RGBA:
            shape = tuple(length + (axis == self.channel_axis) for axis, length in enumerate(shape))
        return {**shapes, self.name: shape if self.perm is None else permutations.permuted(shape, self.perm)}


def recorded(metadata: Mapping[str, str]) -> list[Adapter]:
    if (text := metadata.get(METADATA_KEY)) is None:
        return []
    try:
        return [Adapter(**relations.frozen(step)) for step in json.loads(text)["steps"]]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ModelError(f"the model's metadata entry '{METADATA_KEY}' is damaged; remove it") from error


def metadata(model: ir.Model, adapters: Sequence[Adapter]) -> dict[str, str]:
    """The model's record, with these steps after its own."""
    steps = [asdict(adapter) for adapter in (*recorded(model.metadata_props), *adapters)]
    for step in steps:
        if step["frame"] == frames.RGB:  # so that a reader that knows no formats still takes the record
            del step["frame"]
    return {METADATA_KEY: json.dumps({"format_version": FORMAT_VERSION, "steps": steps})}
