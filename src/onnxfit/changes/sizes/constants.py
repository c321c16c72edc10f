"""Brings the constants that state a size up to date: targets, sizes, and bounds.

A file does not say which of its numbers were computed from the size. What cannot be derived is assumed, and said.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction

from onnxfit.changes.refusals import RefusedError
from onnxfit.changes.sizes import parts, sliding
from onnxfit.changes.sizes.parts import Parts
from onnxfit.changes.sizes.step import Step, listed
from onnxfit.graph import dims as symbolic
from onnxfit.graph import nodes, values
from onnxfit.graph.dims import Dim
from onnxfit.ops import families, parameters, since
from onnxfit.ops.parameters import Span
from onnxfit.rewrite import build

_ROUNDING = 1e-6  # of a factor in float32


def reshape(step: Step) -> list[Parts]:
    """Returns the parts of the output's axes."""
    node = step.node
    target = listed(step.twin, 1) if node.op_type == "Reshape" else None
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
    if not parameters.resizes_by_size(node):
        _resize_by_scales(step)
        return
    old_sizes = listed(step.twin, 3)
    sizes = listed(node, 3)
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


def _resize_by_scales(step: Step) -> None:
    """Converters write a size as its ratio to the input's, such as 513/33, or 33 after a global pool."""
    node = step.node
    scales = parameters.resize_scales(step.twin)
    if scales is None or scales != parameters.resize_scales(node):
        return
    stated = {}
    for axis, (scale, before) in enumerate(zip(scales, step.dims(step.twin.inputs[0]))):
        if isinstance(before, int) and scale != 1 and not all(part.is_fixed for part in step.axes[axis]):
            size = round(before * scale)
            if math.isclose(size, before * scale, rel_tol=_ROUNDING) and (before == 1 or not _is_round(scale)):
                stated[axis] = _new_size(step, axis, size)
    if not stated:
        return
    position = parameters.resize_operands(node)
    if position.sizes is None:
        raise RefusedError(node, "has factors that came from the old size; convert the model with --opset 11 first")
    ratios = [Fraction(scale).limit_denominator() for scale in scales]
    scaled = [now * ratio.numerator // ratio.denominator for now, ratio in zip(step.dims(node.inputs[0]), ratios)]
    sizes = [stated.get(axis, length) for axis, length in enumerate(scaled)]
    no_scales = None if step.editor.opset >= since.RESIZE_WITHOUT_REGION else step.editor.constant([], "float32")
    step.editor.set_input(node, position.scales, no_scales)
    step.editor.set_input(node, position.sizes, step.vector(sizes))
    step.editor.set_attributes(node, axes=None)


def _is_round(scale: float) -> bool:
    """Whether someone would have typed the factor, as 1.5 or 1/3."""
    return math.isclose(scale, round(scale, 2), rel_tol=_ROUNDING) or math.isclose(
        1 / scale, round(1 / scale), rel_tol=_ROUNDING
    )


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
    updated = [_new_bounds(step, axis, old_spans[axis], span) for axis, span in spans.items()]
    if updated != [(span.start, span.end) for span in spans.values()]:
        step.set_list("starts", 1, [start for start, _ in updated])
        step.set_list("ends", 2, [end for _, end in updated])


def _new_bounds(step: Step, axis: int, old: Span, span: Span) -> tuple[Dim, Dim]:
    """A bound keeps its distance from the nearer end of the axis."""
    if (lengths := step.lengths(axis)) is None or old != span:
        return span.start, span.end
    before, now = lengths

    def moved(bound: int) -> Dim:
        if bound < 0 or bound >= parameters.NO_END:
            return bound
        if bound >= before:
            return max(now, bound) if isinstance(now, int) else parameters.NO_END
        if 2 * bound == before:
            step.assume("cuts its input in the middle")
            return now // 2
        if 2 * bound > before:
            step.assume("counts from the end of its input")
            return max(bound + now - before, 0) if isinstance(now, int) else bound - before
        return bound

    start = moved(span.start)
    taken = span.end - span.start
    if span.step == 1 and 0 <= span.start < span.end < before and (new := step.precedent(axis, taken)) is not None:
        step.assume("crops to the size of an earlier tensor")
        start = (now - new) // 2 if span.start and (before - taken) // 2 == span.start else start
        return start, start + new
    return start, moved(span.end)


def _split(step: Step) -> None:
    axis = parameters.axis_of(step.node)
    sizes = parameters.listed(step.node, "split", 1)
    if axis is None or not sizes or (lengths := step.lengths(axis)) is None or sum(sizes) == lengths.new:
        return
    earlier = [new for size in sizes if (new := step.precedents.new_length(size, None)) is not None]
    largest = max(sizes) + lengths.new - lengths.old
    if len(earlier) == len(sizes) and sum(earlier) == lengths.new:
        step.assume("splits into the sizes of earlier tensors")
        step.set_list("split", 1, earlier)
    elif len(set(sizes)) == 1 and (not isinstance(lengths.new, int) or lengths.new % len(sizes) == 0):
        step.assume(f"splits into {len(sizes)} equal parts")
        step.set_list("split", 1, [lengths.new // len(sizes)] * len(sizes))
    elif 2 * max(sizes) > lengths.old and symbolic.stand_in(largest) > 0:
        step.assume("splits off parts of a fixed length")
        step.set_list("split", 1, [largest if size == max(sizes) else size for size in sizes])
    else:
        raise RefusedError(step.node, f"splits a length of {lengths.old} into {sizes}, and now gets another")


def _expand(step: Step) -> None:
    target = listed(step.node, 1)
    if target is None or None in target:
        return
    updated = [length for length in target if length is not None]
    for axis in range(-min(len(target), len(step.axes)), 0):
        if (lengths := step.lengths(axis)) is not None and updated[axis] == lengths.old != 1:
            updated[axis] = lengths.new
    if updated != target:
        step.set_list("shape", 1, updated)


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
    **dict.fromkeys(families.POOL | families.CONVOLUTION, sliding.update),
    **dict.fromkeys(families.RESIZE, _resize),
    "ConvTranspose": _conv_transpose,
    "Expand": _expand,
    "Gather": _gather,
    "Slice": _slice,
    "Split": _split,
}
