"""Changes the element types of inputs and outputs, and turns float images into bytes."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxfit.changes import ends
from onnxfit.changes.ends import Ends, Levels
from onnxfit.errors import UsageError
from onnxfit.layout.interface import Interface
from onnxfit.pipeline import output_ranges
from onnxfit.pipeline.request import Request
from onnxfit.pipeline.steps.base import State, Step
from onnxfit.relations import Relation, composed
from onnxfit.rewrite.editor import Editor
from onnxfit.runtime.base import Feeds, Outputs

_WHITE = 255
_COLOURS = 3


@dataclass(frozen=True)
class Retyped(Relation):
    """One input or output has another type. For an image, `span` became 0 to 255, and `alpha_axis` gained a channel."""

    kind = "type"

    name: str
    is_output: bool
    old: str
    new: str
    span: tuple[float, float] | None
    alpha_axis: int | None

    @property
    def changes_inputs(self) -> bool:
        return not self.is_output

    @property
    def converted(self) -> frozenset[str]:
        return frozenset({self.name})

    def old_feeds(self, feeds: Feeds) -> Feeds:
        return feeds if self.is_output else {**feeds, self.name: feeds[self.name].astype(self.old)}

    def new_feeds(self, sample: Feeds) -> Feeds | None:
        return sample if self.is_output else {**sample, self.name: sample[self.name].astype(self.new)}

    @np.errstate(over="ignore")
    def new_outputs(self, old: Outputs) -> Outputs:
        if not self.is_output or (result := old.get(self.name)) is None:
            return old
        if self.span is not None:
            result = np.rint(np.interp(np.nan_to_num(result), self.span, (0, _WHITE)))
        if self.alpha_axis is not None:
            result = np.insert(result, _COLOURS, _WHITE, self.alpha_axis)
        return {**old, self.name: np.asarray(result).astype(self.new)}


@dataclass(frozen=True)
class ConvertTypes(Step):
    may_change_inputs = True

    wanted: Ends

    @staticmethod
    def of(request: Request, *, after_frames: bool = False) -> ConvertTypes | None:
        """An input that is resized or normalized is narrowed afterwards, so that arithmetic keeps the model's type."""
        asked = request.options
        has_alpha = asked.output_format == "rgba"
        if asked.output_range is not None and "uint8" not in asked.output_type and not has_alpha:
            raise UsageError("--output-range is for --output-type uint8")
        inputs = _types(asked.input_type) - {ir.DataType.UINT8}  # bytes are frames, which the interface converts
        late = inputs & {ir.DataType.FLOAT16} if Interface.of(asked).converts_pixels else frozenset()
        early = Ends(inputs - late, _types(asked.output_type), Levels(*asked.output_range or ()), has_alpha)
        wanted = Ends(late) if after_frames else early
        return ConvertTypes(wanted) if wanted else None

    def apply(self, state: State) -> Relation | None:
        if not (conversions := ends.plan(state.model, self.wanted)):
            return None
        output_ranges.check(state.model, conversions, state.found.samples, state.request)
        ends.apply(Editor(state.model), conversions)
        state.record("types", "; ".join(map(str, conversions)))
        return composed(
            Retyped(c.name, c.is_output, c.old.numpy().name, c.new.numpy().name, c.span, c.alpha_axis)
            for c in conversions
        )


def _types(names: tuple[str, ...]) -> frozenset[ir.DataType]:
    return frozenset(ir.DataType.from_numpy(np.dtype(name)) for name in names)
