"""The record of how a model's interface was changed, which lets verification feed each model its own form."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfit.errors import ModelError
from onnxfit.graph.tensors import Array
from onnxfit.layout import frames
from onnxfit.ops import permutations
from onnxfit.ops.permutations import Perm

METADATA_KEY = "onnxfit.interface"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Adapter:
    """The new tensor is the old one transposed by `perm`. The old input is `(pixels - mean) / std`.

    `frame` is the format that the pixels arrive in.
    """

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
        if self.uint8 or self.mean or self.std:
            old = old.astype(self.real_type)
        if self.mean:
            old = old - self.along_channels(self.mean, old.ndim).astype(self.real_type)
        if self.std:
            old = old / self.along_channels(self.std, old.ndim).astype(self.real_type)
        return np.ascontiguousarray(old)


def to_old_forms(arrays: Mapping[str, Any], adapters: Sequence[Adapter], *, outputs: bool) -> dict[str, Any]:
    result = dict(arrays)
    for adapter in reversed(adapters):
        if adapter.is_output == outputs and adapter.name in result:
            result[adapter.name] = adapter.to_old_form(result[adapter.name])
    return result


def recorded(model: ir.Model) -> list[Adapter]:
    if (text := model.metadata_props.get(METADATA_KEY)) is None:
        return []
    try:
        steps = json.loads(text)["steps"]
        frozen: list[Any] = [{k: tuple(v) if isinstance(v, list) else v for k, v in step.items()} for step in steps]
        return [Adapter(**step) for step in frozen]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ModelError(f"the model's metadata entry '{METADATA_KEY}' is damaged; remove it") from error


def metadata(model: ir.Model, adapters: Sequence[Adapter]) -> dict[str, str]:
    """The model's record, with these steps after its own."""
    steps = [asdict(adapter) for adapter in (*recorded(model), *adapters)]
    for step in steps:
        if step["frame"] == frames.RGB:  # so that a reader that knows no formats still takes the record
            del step["frame"]
    return {METADATA_KEY: json.dumps({"format_version": FORMAT_VERSION, "steps": steps})}
