"""Makes the model take the frames that the device gives, and give the layout that it wants."""

from __future__ import annotations

from dataclasses import dataclass, replace

from onnxfit.layout import adapting, interface
from onnxfit.layout.interface import Interface
from onnxfit.pipeline.request import Request
from onnxfit.pipeline.steps.base import State, Step
from onnxfit.relations import Relation, composed


@dataclass(frozen=True)
class AdaptInterface(Step):
    is_checked_alone = False
    may_change_inputs = True

    wanted: Interface

    @staticmethod
    def of(request: Request) -> AdaptInterface | None:
        wanted = Interface.of(request.options)
        if wanted == Interface():
            return None
        as_floats, wraps = request.target.resizes_frames_as_floats, "Resize" in request.target.fatal_ops
        return AdaptInterface(replace(wanted, resizes_as_floats=as_floats, wraps_resized_bytes=wraps))

    def apply(self, state: State) -> Relation | None:
        if not (adapters := interface.plan(state.model, self.wanted)):
            return None
        adapting.apply(state.driver.editor, adapters)
        for adapter in adapters:
            if (framing := adapter.framing) is not None:
                (scale_x, scale_y), (offset_x, offset_y) = framing.scale, framing.offset
                state.record(
                    "frames",
                    f"'{adapter.name}' takes {framing.frame_size[0]}x{framing.frame_size[1]}, and the point (x, y) of "
                    f"a frame is ({scale_x:.6g} x {offset_x:+.6g}, {scale_y:.6g} y {offset_y:+.6g}) for the model",
                )
        return composed(adapters)
