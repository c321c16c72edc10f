"""Brings the kernels and pads that were computed from the size up to date."""

from __future__ import annotations

from collections.abc import Sequence

from onnxfit.changes.refusals import RefusedError
from onnxfit.changes.sizes.step import Step
from onnxfit.graph import nodes
from onnxfit.ops import windows
from onnxfit.ops.windows import Window

# A pool of fixed windows is small, or leaves many of them. An adaptive one leaves a few, each of many elements.
_LARGEST_PLAIN_KERNEL = 3
_MOST_ADAPTIVE_BINS = 8
_ADAPTIVE_RATIO = 4


def update(step: Step) -> None:
    """For convolutions and pools."""
    node = step.node
    resolved = windows.windows(step.twin)
    if resolved is None or windows.auto_pad(node).startswith("SAME"):
        return
    if windows.is_pool(node) and not any(windows.pads_attribute(resolved)):
        if tuple(window.size for window in resolved) == step.dims(step.twin.inputs[0])[2:]:
            _stay_global(step)
        elif _is_adaptive(step, resolved):
            _keep_bins(step, resolved)
    else:
        _pad_as_same(step, resolved)


def _stay_global(step: Step) -> None:
    node = step.node
    image = step.dims(node.inputs[0])[2:]
    step.assume("pools over the whole image")
    if all(isinstance(length, int) for length in image) or len(nodes.results(node)) > 1:
        step.set_list("kernel_shape", None, image)
    else:
        pooled = step.editor.op(f"Global{node.op_type}", node.inputs[0], p=nodes.attribute(node, "p"))
        step.editor.replace(node.outputs[0], pooled)


def _is_adaptive(step: Step, resolved: Sequence[Window]) -> bool:
    """Whether the pool was asked for a number of bins. Exporters write that as windows that tile the input."""
    changed = {index: lengths.old for index in range(len(resolved)) if (lengths := step.lengths(index + 2))}
    tiles = [resolved[i].size == resolved[i].stride and old % resolved[i].size == 0 for i, old in changed.items()]
    if not tiles or not all(tiles):
        return False
    kernels = {resolved[index].size for index in changed}
    bins = {old // resolved[index].size for index, old in changed.items()}
    if "adaptive" in " ".join([step.node.name or "", *step.node.metadata_props.values()]).lower():
        return True
    if max(kernels) <= _LARGEST_PLAIN_KERNEL or max(bins) > _MOST_ADAPTIVE_BINS or len(kernels) < len(bins):
        return False
    if len(bins) < len(kernels) or min(kernels) >= _ADAPTIVE_RATIO * max(bins):
        return True
    if min(bins) >= 2 * max(kernels):
        return False
    raise RefusedError(
        step.node, f"may pool by {max(kernels)} or to {max(bins)} bins, which differ now; export the model again"
    )


def _keep_bins(step: Step, resolved: Sequence[Window]) -> None:
    kernel = [window.size for window in resolved]
    strides = [window.stride for window in resolved]
    for index, window in enumerate(resolved):
        if (lengths := step.lengths(index + 2)) is not None:
            bins = lengths.old // window.size
            if not isinstance(lengths.new, int) or lengths.new % bins:
                raise RefusedError(step.node, f"pools to {bins} bins, so its input has to be a fixed multiple of that")
            kernel[index] = strides[index] = lengths.new // bins
    step.assume("pools to a fixed number of bins")
    step.editor.set_attributes(step.node, kernel_shape=kernel, strides=strides)


def _same_pads(window: Window, length: int) -> tuple[int, int]:
    total = max(window.size - (length % window.stride or window.stride), 0)
    return total // 2, total - total // 2


def _pad_as_same(step: Step, resolved: Sequence[Window]) -> None:
    """Uneven pads that a converter worked out for SAME are worked out again."""
    pads = windows.pads_attribute(list(resolved))
    image = step.dims(step.twin.inputs[0])[2:]
    is_same = [
        isinstance(length, int) and (window.pad_before, window.pad_after) == _same_pads(window, length)
        for window, length in zip(resolved, image)
    ]
    for index, window in enumerate(resolved):
        lengths = step.lengths(index + 2)
        if lengths is None or not is_same[index] or window.pad_before == window.pad_after or window.stride == 1:
            continue
        if not isinstance(lengths.new, int):
            if not all(is_same) or {*nodes.attribute(step.node, "dilations", [1])} != {1}:
                raise RefusedError(step.node, "has pads that depend on the size, and cannot be dynamic")
            step.assume("pads as SAME does")
            step.editor.set_attributes(step.node, pads=None, auto_pad="SAME_UPPER")
            return
        if _same_pads(window, lengths.new) != _same_pads(window, lengths.old):
            step.assume("pads as SAME does")
            pads[index :: len(resolved)] = _same_pads(window, lengths.new)
            step.set_list("pads", None, pads)
