"""Refuses a new type for an output whose values it cannot hold."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from contextlib import suppress

import numpy as np
import onnx_ir as ir

from onnxfit import observing
from onnxfit.camera import frames
from onnxfit.changes.ends import Conversion
from onnxfit.errors import UnmetError
from onnxfit.graph.tensors import Array
from onnxfit.layout import interface
from onnxfit.pipeline.request import Request
from onnxfit.runtime.base import Feeds, RunError
from onnxfit.samples import Samples
from onnxfit.verifier import draws

_MOST_SAMPLES = 4
# Plain pictures, as shares of white. Noise would make a sharpening network overshoot.
_GREYS = (0.2, 0.5, 0.8)
# A picture overshoots black and white a little, at its edges. So the test is for this many percent of its pixels,
_PERCENT_OUTSIDE = 10
# lying outside by this share of the range.
_OVERSHOOT = 0.25
_USUAL_RANGES = ((0, 1), (-1, 1), (0, 255))


def check(model: ir.Model, conversions: Sequence[Conversion], samples: Samples | None, request: Request) -> None:
    """A model that cannot be run here is let through, and is reported as unverified."""
    as_halves = [c.name for c in conversions if c.is_output and c.new is ir.DataType.FLOAT16]
    as_bytes = [c.name for c in conversions if c.span is not None and request.options.output_range is None]
    if not as_halves and not as_bytes:
        return
    with suppress(RunError, draws.UndrawableError):
        for result in observing.outputs(model, _ordinary_inputs(model, samples, request)):
            for name in as_halves:
                if np.abs(result[name][np.isfinite(result[name])]).max(initial=0) > np.finfo(np.float16).max:
                    raise UnmetError(f"output '{name}' does not fit float16")
            for name in as_bytes:
                _check_is_from_0_to_1(name, result[name][np.isfinite(result[name])])


def _ordinary_inputs(model: ir.Model, samples: Samples | None, request: Request) -> Iterable[Feeds]:
    """With flags that convert pixels, the data may be frames, which this model does not take yet."""
    wanted = interface.Interface.of(request.options)
    if samples is not None and not wanted.converts_pixels:
        return itertools.islice(samples, _MOST_SAMPLES)
    feeds = draws.feeds_for(model)
    cameras = {adapter.name: adapter for adapter in interface.plan(model, wanted) if adapter.converts_pixels}
    images = [name for name in interface.pictures(model) if feeds[name].dtype.kind == "f"]
    pictures = []
    for grey in _GREYS:
        picture = {name: np.full_like(feeds[name], grey) for name in images}
        for name, camera in cameras.items():
            white = frames.WHITE if camera.uint8 or max((*camera.mean, *camera.std), default=1) > 1 else 1
            picture[name] = camera.normalized(np.full_like(feeds[name], grey * white))
        pictures.append({**feeds, **picture})
    return pictures


def _check_is_from_0_to_1(name: str, pixels: Array) -> None:
    if not pixels.size:
        return
    low, high = np.percentile(pixels, [_PERCENT_OUTSIDE, 100 - _PERCENT_OUTSIDE])
    fitting = [(a, b) for a, b in _USUAL_RANGES if a - _OVERSHOOT * (b - a) <= low and high <= b + _OVERSHOOT * (b - a)]
    if (0, 1) not in fitting:
        black, white = fitting[0] if fitting else (f"{pixels.min():.3g}", f"{pixels.max():.3g}")
        raise UnmetError(
            f"output '{name}' has values from {pixels.min():.3g} to {pixels.max():.3g}, so taking 0 for black and 1 "
            f"for white would clip it. State the range, as in --output-range={black},{white}"
        )
