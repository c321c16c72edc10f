"""How an image input or output was adapted to a device, and the record of that in the model's metadata."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass

import numpy as np

from onnxfit import relations
from onnxfit.camera import frames
from onnxfit.camera.framing import Framing
from onnxfit.errors import ModelError
from onnxfit.graph.tensors import Array
from onnxfit.ops import permutations
from onnxfit.ops.permutations import Perm
from onnxfit.relations import Relation
from onnxfit.runtime.base import Feeds, Outputs, Shapes

METADATA_KEY = "onnxfit.interface"
FORMAT_VERSION = 1
# Written only if they differ from the default, so that a reader that does not know them still takes the record.
_OPTIONAL = ("frame", "yuv_matrix", "yuv_range", "framing")
# Written for the program that maps boxes back to the frame.
_DERIVED = ("scale", "offset")


@dataclass(frozen=True)
class Adapter(Relation):
    """The new tensor is the old one transposed by `perm`. The old input is `(pixels - mean) / std`.

    `frame` is the format that the pixels arrive in, and `framing` fits their size to the model's.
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
    yuv_matrix: str = frames.BT601
    yuv_range: str = frames.LIMITED
    framing: Framing | None = None

    def __post_init__(self) -> None:
        if isinstance(self.framing, dict):  # as it was stored
            stored = {key: item for key, item in self.framing.items() if key not in _DERIVED}
            object.__setattr__(self, "framing", Framing(**stored))

    @property
    def yuv(self) -> frames.Yuv | None:
        return (
            frames.Yuv(self.frame, self.yuv_matrix, self.yuv_range, self.framing)
            if self.frame in frames.PLANAR
            else None
        )

    @property
    def row_axis(self) -> int:
        """In the old layout. The columns follow."""
        return 2 if self.channel_axis == 1 else 1

    @property
    def new_row_axis(self) -> int:
        return self.row_axis if self.perm is None else self.perm.index(self.row_axis)

    @property
    def converts_pixels(self) -> bool:
        return bool(self.uint8 or self.mean or self.std or self.bgr or self.frame != frames.RGB or self.framing)

    def along_channels(self, numbers: Sequence[float], rank: int) -> Array:
        return np.reshape(numbers, [-1 if axis == self.channel_axis else 1 for axis in range(rank)])

    def to_old_form(self, new: Array) -> Array:
        if self.yuv is not None:
            old = np.moveaxis(self.yuv.decode(new), 1, self.channel_axis)
        else:
            old = new if self.framing is None else self.framing.resized(new, self.new_row_axis)
            old = old if self.perm is None else old.transpose(permutations.inverse(self.perm))
            old = np.take(old, range(frames.COLOURS), self.channel_axis) if self.frame == frames.RGBA else old
        if self.framing is not None:
            old = np.pad(old, self.framing.bars(self.row_axis), constant_values=self.framing.fill)
        if self.bgr:
            old = np.flip(old, self.channel_axis)
        return self.normalized(old)

    def normalized(self, old: Array) -> Array:
        """Pixels in the old layout, as the old model takes them."""
        if self.real_type == "uint8" and old.dtype.kind == "f":  # they were resized as floats
            old = frames.as_bytes(old)
        if self.uint8 or self.mean or self.std:
            old = old.astype(self.real_type)
        if self.mean:
            old = old - self.along_channels(self.mean, old.ndim).astype(self.real_type)
        if self.std:
            old = old / self.along_channels(self.std, old.ndim).astype(self.real_type)
        return np.ascontiguousarray(old)

    def to_new_form(self, old: Array) -> Array:
        """Undoes `to_old_form`, for RGB frames of the model's size."""
        if self.std:
            old = old * self.along_channels(self.std, old.ndim).astype(self.real_type)
        if self.mean:
            old = old + self.along_channels(self.mean, old.ndim).astype(self.real_type)
        if self.uint8:
            old = frames.as_bytes(old)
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
        if self.frame != frames.RGB or self.framing is not None:
            return None
        return {**sample, self.name: self.to_new_form(sample[self.name])}

    def new_shapes(self, shapes: Shapes) -> Shapes:
        if self.is_output or self.name not in shapes:
            return shapes
        shape = shapes[self.name]
        if self.framing is not None:
            shape = (*shape[: self.row_axis], *self.framing.frame_size[::-1], *shape[self.row_axis + 2 :])
        if self.yuv is not None:
            return {**shapes, self.name: (shape[0], shape[self.row_axis] * 3 // 2, shape[self.row_axis + 1])}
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


def metadata(adapters: Sequence[Adapter]) -> dict[str, str]:
    steps = []
    for adapter in adapters:
        step = asdict(adapter)
        if adapter.framing is not None:
            step["framing"] |= {key: getattr(adapter.framing, key) for key in _DERIVED}
        steps.append({key: item for key, item in step.items() if key not in _OPTIONAL or item != getattr(Adapter, key)})
    return {METADATA_KEY: json.dumps({"format_version": FORMAT_VERSION, "steps": steps})}
