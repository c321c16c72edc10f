"""Decides how inputs and outputs have to be adapted, so that a model takes what the device gives."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import onnx_ir as ir

from onnxfit.camera import frames
from onnxfit.camera.adapters import Adapter, recorded
from onnxfit.camera.framing import STRETCH, Framing, Size
from onnxfit.errors import UsageError, unknown_name
from onnxfit.graph import nodes, values
from onnxfit.layout import detection
from onnxfit.layout.detection import NCHW, NHWC
from onnxfit.ops import families, permutations, ranks
from onnxfit.options import Options
from onnxfit.options.parsing import UNNAMED as ALL

_SMALLEST_STD = 1e-30
_CAMERA_CHANNELS = (1, 3, 4)
_NO_FRAME = re.compile(r"state|hidden|cache|memory|recurr", re.IGNORECASE)


@dataclass(frozen=True)
class Interface:
    """The interface that is asked for. Layouts are by name, or under ALL."""

    input_layout: Mapping[str, str] = field(default_factory=dict)
    output_layout: Mapping[str, str] = field(default_factory=dict)
    current_layout: Mapping[str, str] = field(default_factory=dict)
    uint8: bool = False
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    bgr: bool = False
    frame: str = frames.RGB
    yuv_matrix: str = frames.BT601
    yuv_range: str = frames.LIMITED
    frame_size: Size | None = None
    frame_fit: str | None = None
    frame_fill: int = 0
    resizes_as_floats: bool = False
    wraps_resized_bytes: bool = False

    @property
    def converts_pixels(self) -> bool:
        return bool(self.uint8 or self.mean or self.std or self.bgr or self.frame != frames.RGB or self.frame_size)

    @staticmethod
    def of(options: Options) -> Interface:
        wanted = Interface(
            options.input_layout,
            options.output_layout,
            options.current_layout,
            "uint8" in options.input_type or options.input_format in frames.PLANAR,
            options.mean,
            options.std,
            options.bgr,
            options.input_format,
            options.yuv_matrix or frames.BT601,
            options.yuv_range or frames.LIMITED,
            options.frame_size,
            options.frame_fit,
            options.frame_fill,
        )
        if (options.yuv_matrix or options.yuv_range) and wanted.frame not in frames.PLANAR:
            raise UsageError("--yuv-matrix and --yuv-range are for --input-format nv12 or nv21")
        wanted._check_scale()
        return wanted

    def _check_scale(self) -> None:
        """Training code states its mean and std for pixels that were first divided by 255."""
        numbers = (*self.mean, *self.std)
        if not self.uint8 or not all(0 <= number <= 1 for number in numbers) or set(numbers) <= {0, 1}:
            return
        meant = " ".join(
            f"{flag} {','.join(f'{frames.WHITE * number:.6g}' for number in given)}"
            for flag, given in (("--mean", self.mean), ("--std", self.std or (1,)))
            if given
        )
        raise UsageError(f"this mean and std are for pixels from 0 to 1, but bytes run to 255; write {meant}")


def pictures(model: ir.Model) -> list[str]:
    """The inputs that are likeliest to be a camera's frames, and not a state, a mask or a map beside them."""

    def likelihood(value: ir.Value) -> tuple[bool, bool, bool]:
        known = values.known_dims(value)
        layout = detection.detect(value, is_input=True).layout
        channels = {NCHW: known[1:2], NHWC: known[-1:]}.get(layout, (known[1], known[-1]))
        is_picture = any(length in _CAMERA_CHANNELS for length in channels)
        return is_picture and not _NO_FRAME.search(values.name(value)), frames.COLOURS in channels, is_picture

    images = [value for value in nodes.fed_inputs(model.graph) if values.rank(value) in ranks.IMAGES]
    images = [value for value in images if values.rank(value) != ranks.SEQUENCE] or images
    best = max(map(likelihood, images), default=None)
    return [values.name(value) for value in images if likelihood(value) == best]


def plan(model: ir.Model, request: Interface) -> list[Adapter]:
    """What has to change. Empty if the model already has the interface asked for."""
    inputs = nodes.fed_inputs(model.graph)
    outputs = list(dict.fromkeys(model.graph.outputs))
    for kind, names, among in (
        ("input", request.input_layout, inputs),
        ("output", request.output_layout, outputs),
        ("input or output", request.current_layout, inputs + outputs),
    ):
        for name in names.keys() - {ALL, *map(values.name, among)}:
            raise unknown_name(kind, name, map(values.name, among))
    adapters = []
    # Naming the camera's input leaves the others alone.
    cameras = [name for name in request.input_layout if name != ALL] or pictures(model)
    wanted = {**dict.fromkeys(cameras or [ALL] if request.converts_pixels else (), ""), **request.input_layout}
    for value, layout in _images(inputs, wanted, request, is_input=True):
        adapter = _turned(value, layout, wanted, is_output=False)
        if request.converts_pixels and (value.name in cameras or (value.name in pictures(model) and ALL in wanted)):
            adapter = _with_pixels(adapter, value, layout, request, recorded(model.metadata_props))
        adapters.append(adapter)
    for value, layout in _images(outputs, request.output_layout, request, is_input=False):
        adapters.append(_turned(value, layout, request.output_layout, is_output=True))
    return [adapter for adapter in adapters if adapter != Adapter(adapter.name, adapter.is_output)]


class _Image(NamedTuple):
    value: ir.Value
    layout: str  # the present one


def _images(
    candidates: Sequence[ir.Value], wanted: Mapping[str, str], request: Interface, is_input: bool
) -> list[_Image]:
    """The tensors that the request applies to."""
    kind = "input" if is_input else "output"
    found = []
    undecided = []
    has_picture = is_input and any(values.rank(value) in (ranks.PICTURE, ranks.VOLUME) for value in candidates)
    for value in candidates:
        name = values.name(value)
        if name not in wanted and ALL not in wanted:
            continue
        if (rank := values.rank(value)) not in ranks.IMAGES:
            if name in wanted:
                raise UsageError(f"{kind} '{name}' has no layout: it needs rank 3, 4 or 5, and has {rank}")
            continue
        if has_picture and rank == ranks.SEQUENCE and name not in wanted:
            continue  # a side input, such as a sound or a list of boxes
        detected = detection.detect(value, is_input=is_input)
        layout = request.current_layout.get(name) or request.current_layout.get(ALL) or detected.layout
        if layout in (NCHW, NHWC):
            found.append(_Image(value, layout))
            continue
        undecided.append(
            UsageError(
                f"the layout of {kind} '{name}' is {layout} ({'; '.join(detected.evidence)}); "
                f"state it with --current-layout {name}=nchw or --current-layout {name}=nhwc"
            )
        )
        if name in wanted or layout == detection.CONFLICTING or (is_input and rank == ranks.PICTURE):
            raise undecided[-1]
    if wanted and not found:
        raise (undecided[0] if undecided else UsageError(f"the model has no image {kind}, one of rank 3, 4 or 5"))
    return found


def _turned(value: ir.Value, layout: str, wanted: Mapping[str, str], is_output: bool) -> Adapter:
    name = values.name(value)
    rank = len(values.known_dims(value))
    target = wanted.get(name) or wanted.get(ALL) or layout
    if target == layout:
        return Adapter(name, is_output)
    perm = permutations.to_channels_last(rank) if target == NHWC else permutations.to_channels_first(rank)
    return Adapter(name, is_output, perm)


def _with_pixels(adapter: Adapter, value: ir.Value, layout: str, request: Interface, earlier: list[Adapter]) -> Adapter:
    known = values.known_dims(value)
    axis = 1 if layout == NCHW else len(known) - 1
    channels = known[axis]
    for flag, numbers in (("--mean", request.mean), ("--std", request.std)):
        if len(numbers) > 1 and len(numbers) != channels and isinstance(channels, int):
            raise UsageError(f"{flag} has {len(numbers)} values, but input '{value.name}' has {channels} channels")
        if not all(map(math.isfinite, numbers)):
            raise UsageError(f"{flag} has a value that is not finite")
    if any(abs(number) < _SMALLEST_STD for number in request.std):
        raise UsageError("--std has a zero, and pixels are divided by it")
    if request.bgr and channels != frames.COLOURS:
        raise UsageError(f"--bgr needs 3 channels, but input '{value.name}' does not have 3")
    if request.frame != frames.RGB:
        frames.check(request.frame, value, axis, is_resized=request.frame_size is not None)
    if request.frame in frames.PLANAR and (adapter.perm or values.dtype(value) not in families.FLOATS):
        raise UsageError(f"--input-format {request.frame} has a layout of its own, and needs a float input")
    kind = values.dtype(value)
    pixels = Adapter(
        adapter.name,
        is_output=False,
        channel_axis=axis,
        uint8=request.uint8,
        mean=request.mean,
        std=request.std,
        bgr=request.bgr,
        frame=request.frame,
        yuv_matrix=request.yuv_matrix,
        yuv_range=request.yuv_range,
    )
    framing = _framing(value, axis, request)
    if any(
        replace(done, perm=None, channel_axis=axis, real_type="float32", framing=None) == pixels for done in earlier
    ):
        pixels = Adapter(adapter.name, is_output=False, channel_axis=axis)
    pixels = replace(pixels, framing=framing)
    if not pixels.converts_pixels:
        return adapter
    if kind is ir.DataType.UINT8 and not pixels.mean and not pixels.std:
        rearranged = replace(pixels, perm=adapter.perm, uint8=False, real_type="uint8")
        return rearranged if rearranged.converts_pixels else adapter
    if kind is None or kind not in families.FLOATS:
        raise UsageError(
            f"input '{value.name}' is {kind.name.lower() if kind else 'untyped'}; only a float input can be converted"
        )
    return replace(pixels, perm=adapter.perm, real_type=kind.numpy().name)


def _framing(value: ir.Value, channel_axis: int, request: Interface) -> Framing | None:
    """None if the frames have the model's size."""
    if request.frame_size is None:
        return None
    sides = [length for axis, length in enumerate(values.known_dims(value)) if axis not in (0, channel_axis)]
    if len(sides) != 2 or not isinstance(height := sides[0], int) or not isinstance(width := sides[1], int):
        raise UsageError(
            f"--frame-size needs a picture with a fixed height and width to resize to, but input '{value.name}' has "
            f"shape {value.shape}; pin them with --input-shape"
        )
    step = frames.BLOCK if request.frame in frames.PLANAR else 1
    if any(length % step for length in request.frame_size):
        raise UsageError(f"an {request.frame} frame has an even width and height; check --frame-size")
    if request.frame_size == (width, height):
        return None
    if request.frame_fit is None and request.frame_size[0] * height != request.frame_size[1] * width:
        raise UsageError(
            f"the frames have other proportions than the {width}x{height} of input '{value.name}'; "
            "say how the model was trained, with --frame-fit stretch, crop or letterbox"
        )
    framing = Framing.of(request.frame_size, (width, height), request.frame_fit or STRETCH, request.frame_fill, step)
    takes_bytes = values.dtype(value) is ir.DataType.UINT8
    return replace(framing, as_floats=request.wraps_resized_bytes if takes_bytes else request.resizes_as_floats)
