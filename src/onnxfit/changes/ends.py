"""Changes the element types of inputs and outputs, and turns float images into frames for a screen."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir

from onnxfit.analysis import intervals
from onnxfit.analysis.intervals import Interval
from onnxfit.errors import UnmetError, UsageError
from onnxfit.graph import nodes, values
from onnxfit.layout import detection
from onnxfit.ops import families, ranks
from onnxfit.rewrite import build
from onnxfit.rewrite.editor import Editor

_UINT8 = ir.DataType.UINT8
_INT32 = ir.DataType.INT32
_INT64 = ir.DataType.INT64
_WHITE = 255
_COLOURS = 3
_UNBATCHED_RANK = 3


class Levels(NamedTuple):
    """The floats that become 0 and 255 in a uint8 image."""

    low: float = 0.0
    high: float = 1.0


@dataclass(frozen=True)
class Ends:
    """New element types of inputs and outputs."""

    input_types: frozenset[ir.DataType] = frozenset()
    output_types: frozenset[ir.DataType] = frozenset()
    output_range: Levels = field(default_factory=Levels)
    output_alpha: bool = False

    def __bool__(self) -> bool:
        return bool(self.input_types or self.output_types or self.output_alpha)


@dataclass(frozen=True)
class Conversion:
    """Of one input or output. `span` is set for an image that becomes bytes, and `alpha_axis` if it gains a channel."""

    name: str
    is_output: bool
    old: ir.DataType
    new: ir.DataType
    span: Levels | None = None
    alpha_axis: int | None = None

    def __str__(self) -> str:
        scale = "" if self.span is None else f" ({self.span.low:g} to {self.span.high:g} as 0 to {_WHITE})"
        alpha = "" if self.alpha_axis is None else ", with an opaque alpha channel"
        return f"{'output' if self.is_output else 'input'} '{self.name}' is {self.new.numpy().name}{scale}{alpha}"


def plan(model: ir.Model, request: Ends) -> list[Conversion]:
    graph = model.graph
    found = []
    for value in nodes.fed_inputs(graph):
        old = values.dtype(value)
        if old is not None and (new := _plain(old, request.input_types)) is not None:
            found.append(Conversion(values.name(value), False, old, new))
    narrowed = {conversion.name for conversion in found if conversion.new is _INT32}
    ranges = intervals.of_integers(graph, {x: Interval.of_type(_INT32) for x in graph.inputs if x.name in narrowed})
    as_bytes = _UINT8 in request.output_types or request.output_alpha
    for value in dict.fromkeys(graph.outputs):
        if (old := values.dtype(value)) is None:
            continue
        name = values.name(value)
        is_image = values.rank(value) in ranks.IMAGES
        if as_bytes and is_image and old in families.FLOATS:
            axis = _colour_axis(value) if request.output_alpha else None
            found.append(Conversion(name, True, old, _UINT8, request.output_range, axis))
        elif request.output_alpha and is_image and old is _UINT8 and not _has_alpha(value):
            found.append(Conversion(name, True, old, _UINT8, None, _colour_axis(value)))
        elif (new := _UINT8 if as_bytes and old in (_INT32, _INT64) else _plain(old, request.output_types)) is not None:
            if new.is_integer() and not ranges.fits(value, new):
                raise UnmetError(f"output '{name}' cannot be proven to fit {new.numpy().name}")
            found.append(Conversion(name, True, old, new))
    if as_bytes and not any(c.new is _UINT8 for c in found) and _UINT8 not in map(values.dtype, graph.outputs):
        raise UsageError("the model has no output that can be uint8: an image of rank 3, 4 or 5, or labels")
    return found


def _plain(old: ir.DataType, wanted: frozenset[ir.DataType]) -> ir.DataType | None:
    if old in families.FLOATS:
        return next(iter((wanted & families.FLOATS) - {old}), None)
    return _INT32 if old is _INT64 and _INT32 in wanted else None


def _channel_axes(image: ir.Value, channels: int) -> list[int]:
    """Those of the first and the last place for channels that have this length."""
    known = values.known_dims(image)
    first = 0 if len(known) == _UNBATCHED_RANK else 1
    return [axis for axis in (first, len(known) - 1) if known[axis] == channels]


def _has_alpha(image: ir.Value) -> bool:
    return bool(_channel_axes(image, _COLOURS + 1)) and not _channel_axes(image, _COLOURS)


def _colour_axis(value: ir.Value) -> int:
    if not (axes := _channel_axes(value, _COLOURS)):
        raise UsageError(f"output '{value.name}' has shape {value.shape}, and rgba needs 3 channels, first or last")
    return axes[-1] if detection.detect(value, is_input=False).layout == detection.NHWC else axes[0]


def apply(editor: Editor, conversions: list[Conversion]) -> None:
    graph = editor.model.graph
    for conversion in conversions:
        value = next(v for v in (graph.outputs if conversion.is_output else graph.inputs) if v.name == conversion.name)
        if value.is_graph_input() and value.is_graph_output():
            raise UsageError(f"'{value.name}' is an output as well as an input, so one cannot change without the other")
        (_convert_output if conversion.is_output else _convert_input)(editor, value, conversion)
    editor.finish()
    editor.restart()


def _convert_input(editor: Editor, value: ir.Value, conversion: Conversion) -> None:
    """A Cast to the new type that the model makes anyway is left with nothing to do."""
    uses = value.uses()
    editor.declare(value, ir.TensorType(conversion.new), value.shape)
    old = editor.after(value, editor.model.graph).op("Cast", value, to=int(conversion.old))
    for reader, index in uses:
        if nodes.op(reader) != "Cast" or values.dtype(reader.outputs[0]) is not conversion.new:
            editor.set_input(reader, index, old)


def _convert_output(editor: Editor, value: ir.Value, conversion: Conversion) -> None:
    editor.at_end(editor.model.graph)
    x = value
    shape = value.shape
    cast = nodes.source(value, "Cast")
    if cast is not None and conversion.new in families.FLOATS and values.dtype(cast.inputs[0]) is conversion.new:
        x = nodes.required(cast)
    if conversion.span is not None or conversion.alpha_axis is not None:
        x = build.cast(editor, x, ir.DataType.FLOAT)
    if conversion.span is not None:
        low, high = conversion.span
        factor = _WHITE / (high - low)
        scaled = editor.op("Mul", x, editor.constant_like(x, factor))
        # The Cast rounds down, and unlike Round every runtime has it.
        x = build.clip(editor, editor.op("Add", scaled, editor.constant_like(x, 0.5 - low * factor)), 0, _WHITE)
    if (axis := conversion.alpha_axis) is not None:
        widths = [(0, int(other == axis)) for other in range(len(values.known_dims(value)))]
        x = build.pad(editor, x, widths, editor.constant_like(x, _WHITE))
        shape = shape and ir.Shape([_COLOURS + 1 if other == axis else dim for other, dim in enumerate(shape)])
    result = editor.op("Cast", x, to=int(conversion.new))
    editor.succeed(value, result)
    editor.declare(result, ir.TensorType(conversion.new), shape)
    editor.release(value)
