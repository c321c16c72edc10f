"""The order of a job. A new kind of change is one file in `steps`, and one line here."""

from __future__ import annotations

from onnxfit.pipeline.request import Request
from onnxfit.pipeline.steps.base import Step
from onnxfit.pipeline.steps.batch import Batch
from onnxfit.pipeline.steps.cut import EndAt, StartAt
from onnxfit.pipeline.steps.element_types import ConvertTypes
from onnxfit.pipeline.steps.interface import AdaptInterface
from onnxfit.pipeline.steps.last_token import LastToken
from onnxfit.pipeline.steps.opset import Opset
from onnxfit.pipeline.steps.pin import Pin, PinByName
from onnxfit.pipeline.steps.precision import Halve, ToFloat32
from onnxfit.pipeline.steps.quantize import PrepareToQuantize, Quantize
from onnxfit.pipeline.steps.rename import Rename
from onnxfit.pipeline.steps.resize import Resize
from onnxfit.pipeline.steps.rewrite import Rewrite
from onnxfit.pipeline.steps.size import SettleSize
from onnxfit.pipeline.steps.split import SplitByRatio, SplitToBudget
from onnxfit.pipeline.steps.stream import Stream, before_streaming


def steps(request: Request) -> list[Step]:
    """Each `of` gives None unless its step was asked for."""
    splits = [SplitToBudget.of(request), SplitByRatio.of(request)]
    before_split = Rewrite(request.optimizers, is_before_split=True) if any(splits) else None
    quantize = Quantize.of(request)
    late_stream = Stream.of(request, after_loss=True)
    listed = [
        # Which part of the model runs, and on what sizes.
        Pin.of(request),
        EndAt.of(request),
        PinByName.of(request),
        StartAt.of(request),
        Pin.of(request, after_cut=True),
        Resize.of(request),
        Batch.of(request),
        SettleSize.of(request),
        # What it is written in, and what it takes and gives.
        ToFloat32.of(request),
        Opset.of(request),
        PrepareToQuantize.of(request),
        ConvertTypes.of(request),
        AdaptInterface.of(request),
        ConvertTypes.of(request, after_frames=True),
        LastToken.of(request),
        Rename.of(request),
        Stream.of(request),
        # How it computes. Fusions would hide structure from a split, so they come after it.
        before_split,
        # A split is planned and measured on the tensors that will really be there.
        *([quantize, before_split] if quantize and before_split else []),
        *splits,
        Rewrite((before_streaming(request) if late_stream else request).optimizers),
        # Last, so that all the rest is verified at full precision.
        Halve.of(request),
        None if before_split else quantize,
        # A lossy model is streamed once its error is known on whole signals, and then fitted to the target again.
        *([late_stream, Rewrite(request.optimizers)] if late_stream else []),
    ]
    return [step for step in listed if step is not None]
