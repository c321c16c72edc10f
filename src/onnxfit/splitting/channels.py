"""Splits convolutions by input or output channels."""

from __future__ import annotations

import onnx_ir as ir

from onnxfit.analysis import cost
from onnxfit.errors import UnmetError
from onnxfit.graph import nodes, values
from onnxfit.linear import LinearLayer
from onnxfit.ops import families
from onnxfit.ops.parameters import Span
from onnxfit.qdq import SelectorManager, quantization, weights
from onnxfit.report import SplitRegion
from onnxfit.rewrite import build
from onnxfit.rewrite.editor import Editor
from onnxfit.splitting.ratio import Ratio, too_many_parts
from onnxfit.splitting.regions import borders
from onnxfit.splitting.unrolled import part_tags


def split(editor: Editor, ratio: Ratio, manager: SelectorManager) -> list[SplitRegion]:
    members = list(editor.model.graph)
    marks = cost.milestones(members)
    done = []
    lengths = []
    for position, node in enumerate(members):
        layer = LinearLayer.of(node)
        if layer is None or not layer.kernel or not all(map(weights.is_rearrangeable, nodes.present(node)[1:])):
            continue
        lengths.append(layer.group if layer.group > 1 else layer.inputs if ratio.axis == "cin" else layer.outputs)
        parts = borders(lengths[-1], ratio.shares)
        dq = quantization.dq_of(layer.x) if manager.group(node) else None
        transposed_groups = layer.group > 1 and layer.output_axis == weights.channel_axis(layer.weight) == 1
        if all(parts) and (dq is None or quantization.is_per_tensor(dq)) and not transposed_groups:
            last = _write(editor, layer, dq, parts, ratio)
            span = marks[position], marks[position + 1]
            done.append(SplitRegion(nodes.label(node), nodes.label(last), 1, "ratio", ratio.axis, len(parts), 0, span))
    if not lengths:
        raise UnmetError("the model has no convolution with constant weights to split")
    if not done:
        raise too_many_parts(ratio, max(lengths))
    return done


def _followers(node: ir.Node) -> list[ir.Node]:
    """The activations and the Q after the convolution, which each part can do for itself."""
    chain: list[ir.Node] = []
    while (reader := values.sole_reader((chain or [node])[-1].outputs[0])) is not None:
        per_element = nodes.op(reader) in families.UNARY or (
            quantization.is_q(reader) and quantization.is_per_tensor(reader)
        )
        if not per_element or not all(map(values.is_constant, nodes.present(reader)[1:])):
            break
        chain.append(reader)
    return chain


def _write(editor: Editor, layer: LinearLayer, dq: ir.Node | None, parts: list[range], ratio: Ratio) -> ir.Node:
    """Returns the last node that was replaced."""
    node, groups, bias = layer.node, layer.group, layer.bias
    x = nodes.required(dq or node)
    sums = groups == 1 and ratio.axis == "cin"
    followers = [] if sums else _followers(node)
    per_group = [count // groups for count in (layer.inputs, layer.outputs, layer.shape[0])]
    results = []
    for index, part in enumerate(parts):
        editor.before(node).tagging(part_tags(index, ratio.devices))
        if groups > 1:
            read, written, stored = (range(part.start * n, part.stop * n) for n in per_group)
            own_weight = weights.sliced(editor, layer.weight, 0, stored)
        else:
            read = written = part
            own_weight = layer.sliced(editor, inputs=part) if sums else layer.sliced(editor, outputs=part)
        own_input = build.slice_(editor, x, {1: Span(read.start, read.stop)}) if groups > 1 or sums else x
        if dq is not None:
            own_input = editor.copy(dq, [own_input, *dq.inputs[1:]]).outputs[0]
        if sums:
            own_bias = bias if index == 0 else None
        else:
            own_bias = None if bias is None else weights.sliced(editor, bias, 0, written)
        result = editor.copy(node, [own_input, own_weight, own_bias], group=len(part) if groups > 1 else 1).outputs[0]
        for follower in followers:
            result = editor.copy(follower, [result, *follower.inputs[1:]]).outputs[0]
        results.append(result)
    editor.tagging({})
    joined = results[0] if sums else build.concat(editor, results, 1)
    for result in results[1:] if sums else ():
        joined = editor.op("Add", joined, result)
    last = (followers or [node])[-1]
    editor.replace(last.outputs[0], joined)
    return last
