"""The size that a memory budget is planned for, where inputs are dynamic or lengths come from the data."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

import onnx_ir as ir

from onnxfit import observing
from onnxfit.analysis import cost
from onnxfit.errors import UnmetError, UsageError, unknown_name
from onnxfit.graph import dims as symbolic
from onnxfit.graph import nodes, values
from onnxfit.graph.dims import Axis, Kind
from onnxfit.ops import families
from onnxfit.options.parsing import UNNAMED
from onnxfit.relations import Relation
from onnxfit.runtime.base import Feeds, RunError
from onnxfit.shapes import infer
from onnxfit.verifier import draws
from onnxfit.verifier.draws import Shapes

# The length of each dynamic axis after the batch, where no size is given, by how many of them an input has.
_LARGE_LENGTHS = {1: 4096, 2: 1024, 3: 128}
_LARGE_TOKEN_COUNT = 512  # what most position tables end at
_LARGE_SAMPLE_COUNT = 1 << 19
# Those lengths are halved until the model takes no more work than this, as a decoder of small latents needs.
_MOST_MULTIPLY_ADDS = 10**12


@dataclass(frozen=True)
class PlannedSize:
    """`shapes` has every input's. `data` is what lengths that depend on the data are taken from."""

    shapes: Shapes
    data: Feeds | None

    def carried(self, relation: Relation, model: ir.Model) -> PlannedSize:
        """For the model after a change to its inputs."""
        shapes = relation.new_shapes(self.shapes)
        inputs = {values.name(value): values.static_shape(value) for value in nodes.fed_inputs(model.graph)}
        carried = {name: shapes[name] if fixed is None else fixed for name, fixed in inputs.items()}
        return PlannedSize(carried, None if self.data is None else relation.new_feeds(self.data))

    def feeds(self, model: ir.Model) -> Feeds:
        """Raises UndrawableError if there is no data of this size and none can be made up."""
        if self.data is not None and all(self.data[name].shape == shape for name, shape in self.shapes.items()):
            return self.data
        return draws.feeds_for(model, self.shapes)


def choose(
    model: ir.Model, largest: Mapping[str, tuple[int, ...]], data: Feeds | None, notes: list[str]
) -> PlannedSize:
    """From --max-shape, or else from the data, or else something large."""
    inputs = nodes.fed_inputs(model.graph)
    stated = _by_input(inputs, largest)
    dynamic = [value for value in inputs if values.static_shape(value) is None]
    if data is not None and not stated:
        stated = {name: array.shape for name, array in data.items()}
    for value in dynamic:
        if values.rank(value) is None:
            raise UsageError(
                f"input '{value.name}' has no shape, so no budget can be planned; give it one with --input-shape"
            )
    shapes = _completed(model, stated) if stated else _large(model, dynamic)
    if dynamic:
        sizes = "; ".join(f"{v.name}={','.join(map(str, shapes[values.name(v)]))}" for v in dynamic)
        advice = "" if largest else " --max-shape sets another."
        notes.append(f"Memory was planned for inputs up to {sizes}, and the figures are for that size.{advice}")
    return PlannedSize(shapes, data)


def _by_input(inputs: list[ir.Value], largest: Mapping[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
    by_name = {values.name(value): value for value in inputs}
    stated = {name: shape for name, shape in largest.items() if name != UNNAMED}
    if UNNAMED in largest:
        dynamic = [name for name, v in by_name.items() if name not in stated and values.static_shape(v) is None]
        if len(candidates := dynamic or list(by_name)) != 1:
            raise UsageError(
                f"say which input the shape is for, as in --max-shape NAME=... (inputs: {', '.join(candidates)})"
            )
        stated[candidates[0]] = largest[UNNAMED]
    for name, shape in stated.items():
        if name not in by_name:
            raise unknown_name("input", name, by_name)
        known = values.dims(by_name[name])
        if known is not None and (
            len(known) != len(shape) or any(isinstance(d, int) and d != n for d, n in zip(known, shape))
        ):
            spelled = ",".join(map(str, shape))
            raise UsageError(
                f"input '{name}' has shape {by_name[name].shape}, which --max-shape {spelled} does not fit"
            )
    return stated


def _completed(model: ir.Model, stated: Shapes) -> Shapes:
    """Inputs that are left out get the lengths that go with the others."""
    inputs = nodes.fed_inputs(model.graph)
    shapes = {values.name(value): values.nominal_shape(value) for value in inputs}
    if any(values.static_shape(value) is None and value.name not in stated for value in inputs):
        with suppress(draws.UndrawableError):
            shapes.update(draws.Drawer(model).sizes.completed(stated))
    return {name: stated.get(name, shape) for name, shape in shapes.items()}


def _large(model: ir.Model, dynamic: list[ir.Value]) -> Shapes:
    leading = next((value for value in dynamic if _dynamic_axes(value)), None)
    if leading is None:
        return {values.name(value): values.nominal_shape(value) for value in nodes.fed_inputs(model.graph)}
    axes = _dynamic_axes(leading)
    shape = list(values.nominal_shape(leading))
    length = _LARGE_LENGTHS.get(len(axes), symbolic.STAND_IN_LENGTH)
    if values.dtype(leading) not in families.FLOATS and len(shape) <= 2:
        length = _LARGE_TOKEN_COUNT
    elif len(axes) == 1 and math.prod(shape) == shape[axes[0]]:
        length = _LARGE_SAMPLE_COUNT
    while True:
        shapes = _completed(
            model, {values.name(leading): tuple(length if a in axes else n for a, n in enumerate(shape))}
        )
        _assume_inputs(model, shapes)
        if length <= symbolic.STAND_IN_LENGTH or sum(map(cost.multiply_adds, model.graph)) <= _MOST_MULTIPLY_ADDS:
            return shapes
        length //= 2


def _dynamic_axes(value: ir.Value) -> list[int]:
    """After the batch, if it has one."""
    known = values.known_dims(value)
    return [axis for axis, dim in enumerate(known) if not isinstance(dim, int) and (axis or len(known) == 1)]


def assume(model: ir.Model, size: PlannedSize) -> str | None:
    """Makes every stand-in length the one that it has at this size. If that took a run, says how it went."""
    _assume_inputs(model, size.shapes)
    unknown = _unknown_lengths(model)
    if not unknown:
        return None
    advice = "Pass the largest inputs that the budget has to hold for with --data FILE.npz"
    problem = f"the lengths of '{unknown[0].name}' are known only at run time"
    random = next((node for node in nodes.walk(model.graph) if families.is_random(node)), None)
    if size.data is None and random is not None:
        raise UnmetError(f"{problem}, and {nodes.named(random)} may make them random. {advice}")
    try:
        infer.assume_lengths(model, _observed(model, unknown, size.feeds(model)))
        source = "were taken from a run on " + (f"drawn inputs. {advice}" if size.data is None else "the data")
    except (draws.UndrawableError, RunError) as error:
        source = f"count as {symbolic.STAND_IN_LENGTH}, so the budget may not hold. No run showed them: {error}"
    infer.infer_model(model)
    return f"Lengths that are known only at run time {source}."


def _assume_inputs(model: ir.Model, shapes: Shapes) -> None:
    if any(values.static_shape(value) is None for value in nodes.fed_inputs(model.graph)):
        infer.assume_lengths(model, {Axis(n, axis): d for n, shape in shapes.items() for axis, d in enumerate(shape)})
        infer.infer_model(model)


def _unknown_lengths(model: ir.Model) -> list[ir.Value]:
    """The tensors that bring in a length from the data, if any work rests on one."""
    written = [value for node in model.graph for value in nodes.results(node) if values.dims(value) is not None]
    working = (value for value in written if (node := value.producer()) and cost.multiply_adds(node))
    if not any(symbolic.depends_on_data(length) for value in working for length in values.known_dims(value)):
        return []

    def brings_one(value: ir.Value) -> bool:
        atoms = filter(None, map(symbolic.atom_of, values.known_dims(value)))
        return any(atom.kind is Kind.DATA and atom.axis and atom.axis.tensor == value.name for atom in atoms)

    return list(filter(brings_one, written))


def _observed(model: ir.Model, tensors: list[ir.Value], feeds: Feeds) -> dict[Axis, int]:
    names = list(map(values.name, tensors))
    (shapes,) = observing.tensors(model, names, [feeds], lambda editor, value: editor.op("Shape", value))
    return {Axis(name, axis): int(length) for name, shape in shapes.items() for axis, length in enumerate(shape)}
