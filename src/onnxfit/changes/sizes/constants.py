"""Brings the constants that state a size up to date: targets, sizes, bounds, kernels and pads.

A file does not say which of its numbers were computed from the size. What cannot be derived is assumed, and said.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from onnxfit.changes.refusals import RefusedError
from onnxfit.changes.sizes import parts
from onnxfit.changes.sizes.parts import Parts, Precedents
from onnxfit.graph import dims as symbolic
from onnxfit.graph import nodes, values
from onnxfit.graph.dims import Dim, Dims
from onnxfit.ops import families, parameters, windows
from onnxfit.ops.parameters import Span
from onnxfit.rewrite import build
from onnxfit.rewrite.editor import Editor
from onnxfit.shapes import rules


class Resizing(NamedTuple):
    """The lengths of one axis at the two sizes."""

    old: int
    new: int


@dataclass
class Step:
    """One node at the new size, and `twin`, the same at the old. `axes` are those of its first input."""

    editor: Editor
    node: ir.Node
    twin: ir.Node
    axes: Sequence[Parts]
    precedents: Precedents
    assume: Callable[[str], None]

    def dims(self, value: ir.Value | None) -> Dims:
        if (known := values.dims(value)) is None:
            raise RefusedError(self.node, "has a shape that is not known")
        return known

    def lengths(self, axis: int) -> Resizing | None:
        """The old and the new length of the first input, if they are fixed and differ."""
        old = self.dims(self.twin.inputs[0])[axis]
        new = self.dims(self.node.inputs[0])[axis]
        return Resizing(old, new) if isinstance(old, int) and isinstance(new, int) and old != new else None

    def precedent(self, axis: int, old: Dim) -> Dim | None:
        return self.precedents.new_length(old, parts.origin_of(self.axes[axis]))

    def is_computed(self, index: int) -> bool:
        """Whether the model works the operand out from a shape that has changed."""
        return _elements(self.node, index) != _elements(self.twin, index)

    def set_list(self, name: str, index: int | None, numbers: Sequence[Dim]) -> None:
        fixed = [number for number in numbers if isinstance(number, int)]
        if len(fixed) < len(numbers):
            raise RefusedError(self.node, "depends on a dynamic length; give every length of the input")
        if index is None or name in self.node.attributes:
            self.editor.set_attributes(self.node, **{name: fixed})
        else:
            self.editor.set_input(self.node, index, self.editor.constant_like(nodes.required(self.node, index), fixed))


def _elements(node: ir.Node, index: int) -> list[Dim | None] | None:
    return rules.shape_operand(nodes.operand(node, index))


def reshape(step: Step) -> list[Parts]:
    """Returns the parts of the output's axes."""
    node = step.node
    target = _elements(step.twin, 1) if node.op_type == "Reshape" else None
    free = target.index(-1) if target is not None and -1 in target else None
    as_it_is = values.dims(node.outputs[0])
    follows = as_it_is is not None and (node.op_type != "Reshape" or step.is_computed(1))
    try:
        dealt = parts.through_reshape(step.axes, step.dims(step.twin.outputs[0]), free)
    except parts.IndivisibleError as error:
        if follows:
            return []
        raise RefusedError(node, str(error)) from None
    after = tuple(map(parts.new_length, dealt.axes))
    if follows:
        return dealt.axes if after == as_it_is else []
    if node.op_type != "Reshape":
        raise RefusedError(node, "removes an axis that is no longer of length 1")
    for guess in dealt.guesses:
        step.assume(guess)
    if after != as_it_is:
        step.set_list("shape", 1, build.reshape_operand(values.dims(node.inputs[0]), after) or after)
        step.editor.set_attributes(node, allowzero=None)
    return dealt.axes


def _resize(step: Step) -> None:
    """A size is that of an earlier tensor, or a whole multiple or fraction of the input's, or else it is fixed."""
    node = step.node
    old_sizes = _elements(step.twin, 3)
    sizes = _elements(node, 3)
    if not old_sizes or not sizes:
        return
    axes = parameters.positive(nodes.attribute(node, "axes", range(len(step.axes))), len(step.axes))
    updated = []
    for axis, old, size in zip(axes, old_sizes, sizes):
        if old is None or size is None:
            return
        updated.append(size if size != old else _new_size(step, axis, old))
    if updated != sizes:
        step.set_list("sizes", 3, updated)


def _new_size(step: Step, axis: int, old: Dim) -> Dim:
    if all(part.is_fixed for part in step.axes[axis]):
        return old
    before = step.dims(step.twin.inputs[0])[axis]
    now = step.dims(step.node.inputs[0])[axis]
    is_multiple = before != 1 and symbolic.quotient(old, before) is not None
    scaled = now * old // before if is_multiple or (old != 1 and symbolic.quotient(before, old) is not None) else None
    if before != old and (earlier := step.precedent(axis, old)) is not None:
        if earlier != scaled:
            step.assume("resizes to the size of an earlier tensor")
        return earlier
    step.assume("resizes to a fixed size" if scaled is None else "resizes by a fixed factor")
    return old if scaled is None else scaled


def _slice(step: Step) -> None:
    old_spans = parameters.slice_spans(step.twin)
    spans = parameters.slice_spans(step.node)
    if old_spans is None or spans is None:
        return
    updated = [_new_span(step, axis, old_spans[axis], span) for axis, span in spans.items()]
    if updated != list(spans.values()):
        step.set_list("starts", 1, [span.start for span in updated])
        step.set_list("ends", 2, [span.end for span in updated])


def _new_span(step: Step, axis: int, old: Span, span: Span) -> Span:
    """A bound keeps its distance from the nearer end of the axis."""
    if (lengths := step.lengths(axis)) is None or old != span:
        return span
    before, now = lengths

    def moved(bound: int) -> int:
        if bound < 0 or bound >= parameters.NO_END:
            return bound
        if bound >= before:
            return max(now, bound)
        if 2 * bound == before:
            step.assume("cuts its input in the middle")
            return now // 2
        if 2 * bound > before:
            step.assume("counts from the end of its input")
            return max(bound + now - before, 0)
        return bound

    start = moved(span.start)
    taken = span.end - span.start
    if span.step == 1 and 0 <= span.start < span.end < before and isinstance(new := step.precedent(axis, taken), int):
        step.assume("crops to the size of an earlier tensor")
        start = (now - new) // 2 if span.start and (before - taken) // 2 == span.start else start
        return Span(start, start + new)
    return Span(start, moved(span.end), span.step)


def _split(step: Step) -> None:
    axis = parameters.axis_of(step.node)
    sizes = parameters.listed(step.node, "split", 1)
    if axis is None or not sizes or (lengths := step.lengths(axis)) is None or sum(sizes) == lengths.new:
        return
    earlier = [new for size in sizes if isinstance(new := step.precedents.new_length(size, None), int)]
    if len(earlier) == len(sizes) and sum(earlier) == lengths.new:
        step.assume("splits into the sizes of earlier tensors")
        step.set_list("split", 1, earlier)
    elif len(set(sizes)) == 1 and lengths.new % len(sizes) == 0:
        step.assume(f"splits into {len(sizes)} equal parts")
        step.set_list("split", 1, [lengths.new // len(sizes)] * len(sizes))
    elif 2 * max(sizes) > lengths.old and (largest := max(sizes) + lengths.new - lengths.old) > 0:
        step.assume("splits off parts of a fixed length")
        step.set_list("split", 1, [largest if size == max(sizes) else size for size in sizes])
    else:
        raise RefusedError(step.node, f"splits a length of {lengths.old} into {sizes}, and now gets {lengths.new}")


def _expand(step: Step) -> None:
    target = _elements(step.node, 1)
    if target is None or None in target:
        return
    updated = [length for length in target if length is not None]
    for axis in range(-min(len(target), len(step.axes)), 0):
        if (lengths := step.lengths(axis)) is not None and updated[axis] == lengths.old != 1:
            updated[axis] = lengths.new
    if updated != target:
        step.set_list("shape", 1, updated)


def _window(step: Step) -> None:
    """A pool over the whole image stays one. Pads that a converter worked out for SAME are worked out again."""
    node = step.node
    kernel = windows.kernel_shape(node)
    if kernel is None or nodes.attribute(node, "auto_pad", "NOTSET").startswith("SAME"):
        return
    pads = list(nodes.attribute(node, "pads", [0] * 2 * len(kernel)))
    image = step.dims(step.twin.inputs[0])[2:]
    if windows.is_pool(node) and tuple(kernel) == image and not any(pads):
        step.assume("pools over the whole image")
        step.set_list("kernel_shape", None, step.dims(node.inputs[0])[2:])
        return
    for index, window in enumerate(windows.axis_windows(node)):
        if window is None or (lengths := step.lengths(index + 2)) is None or window.pad_before == window.pad_after:
            continue
        old, new = (max(window.size - (length % window.stride or window.stride), 0) for length in lengths)
        if old != new and (window.pad_before, window.pad_after) == (old // 2, old - old // 2):
            step.assume("pads as SAME does")
            pads[index :: len(kernel)] = [new // 2, new - new // 2]
            step.set_list("pads", None, pads)


def _conv_transpose(step: Step) -> None:
    if (stated := nodes.attribute(step.node, "output_shape")) is None:
        return
    updated = list(stated)
    for index in range(-len(step.axes) + 2, 0):
        if (lengths := step.lengths(index)) is not None:
            stride = nodes.attribute(step.node, "strides", [1] * len(step.axes))[index]
            updated[index] += (lengths.new - lengths.old) * stride
    step.set_list("output_shape", None, updated)


def _gather(step: Step) -> None:
    axis = parameters.axis_of(step.node)
    indices = values.integers(step.node.inputs[1])
    if axis is None or indices is None or (lengths := step.lengths(axis)) is None or step.is_computed(1):
        return
    if indices == [lengths.old - 1] != [0]:
        step.assume("takes the last element")
        last = nodes.required(step.node, 1)
        step.editor.set_input(step.node, 1, step.editor.derived([last], lambda index: index * 0 - 1))
    elif indices not in ([0], [-1]):
        raise RefusedError(step.node, f"reads '{nodes.required(step.node, 1).name}', which is tied to the size")


UPDATES: dict[str, Callable[[Step], None]] = {
    **dict.fromkeys(families.POOL | families.CONVOLUTION, _window),
    "ConvTranspose": _conv_transpose,
    "Expand": _expand,
    "Gather": _gather,
    "Resize": _resize,
    "Slice": _slice,
    "Split": _split,
}
