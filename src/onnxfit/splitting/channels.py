"""Splits linear layers by input or output channels."""

from __future__ import annotations

import onnx_ir as ir

from onnxfit.analysis import cost, times
from onnxfit.analysis.cost_model import CostModel
from onnxfit.errors import UnmetError
from onnxfit.graph import nodes, values
from onnxfit.linear import LinearLayer
from onnxfit.ops import families, since
from onnxfit.ops.parameters import Span
from onnxfit.qdq import quantization, weights
from onnxfit.qdq.units import UnitGraph
from onnxfit.report import SplitRegion
from onnxfit.rewrite import build
from onnxfit.rewrite.editor import Editor
from onnxfit.splitting.pricing import Work
from onnxfit.splitting.ratio import Ratio, Shared, part_tags, too_many_parts
from onnxfit.splitting.regions import borders
from onnxfit.splitting.sharing import HANDOVER, TRANSFER


def split(editor: Editor, ratio: Ratio, costs: CostModel) -> Shared:
    members = list(editor.model.graph)
    marks = cost.milestones(members)
    whole = Work(UnitGraph(editor.model.graph, costs.groups).units, costs).total.time
    layers = filter(None, map(LinearLayer.of, members))
    whole += times.BYTE * sum(values.nominal_bytes(weights.stored(layer.weight)) for layer in layers)
    done = []
    lengths = []
    savings = []
    can_be_split = False
    for position, node in enumerate(members):
        if (layer := LinearLayer.of(node)) is None or not _has_separable_weights(layer):
            continue
        lengths.append(layer.group if layer.group > 1 else layer.inputs if ratio.axis == "cin" else layer.outputs)
        parts = borders(lengths[-1], ratio.shares)
        dq = quantization.dq_of(layer.x) if costs.groups.group(node) else None
        if not all(parts) or (dq is not None and not quantization.is_per_tensor(dq)):
            continue
        can_be_split = True
        if (saving := _saving(layer, ratio)) > 0 or ratio.everywhere:
            savings.append(saving)
            last = _write(editor, layer, dq, parts, ratio)
            span = marks[position], marks[position + 1]
            done.append(SplitRegion(nodes.label(node), nodes.label(last), 1, "ratio", ratio.axis, len(parts), 0, span))
    if not lengths:
        raise UnmetError("the model has no convolution or matrix product with constant weights to split")
    if not can_be_split:
        raise too_many_parts(ratio, max(lengths))
    return Shared(done, 1 - sum(savings) / max(whole, 1))


def _has_separable_weights(layer: LinearLayer) -> bool:
    if not all(map(weights.is_rearrangeable, nodes.present(layer.node)[1:])) or layer.transposes_input:
        return False
    if layer.bias is not None and values.static_shape(layer.bias) != (layer.outputs,):
        return False
    # A grouped ConvTranspose has one scale for the same output of every group.
    return not (layer.group > 1 and layer.output_axis == weights.channel_axis(layer.weight) == 1)


def _saving(layer: LinearLayer, ratio: Ratio) -> float:
    """The time by which the devices are faster than the fastest of them alone. The host joins their results."""
    time = cost.multiply_adds(layer.node) + times.BYTE * values.nominal_bytes(weights.stored(layer.weight))
    results = len(ratio.shares) if layer.group == 1 and ratio.axis == "cin" else 1
    moved = values.nominal_bytes(layer.x) + (1 + results) * values.nominal_bytes(layer.result)
    return float(time * (1 - max(ratio.shares) / sum(ratio.shares))) - 2 * HANDOVER - TRANSFER * moved


def _followers(node: ir.Node) -> list[ir.Node]:
    """The activations and the Q after the layer, which each part can do for itself."""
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
        editor.before(node).tagging(part_tags(index, ratio))
        if groups > 1:
            read, written, stored = (range(part.start * n, part.stop * n) for n in per_group)
            own_weight = weights.sliced(editor, layer.weight, 0, stored)
        else:
            read = written = part
            own_weight = layer.sliced(editor, inputs=part) if sums else layer.sliced(editor, outputs=part)
        own_input = build.slice_(editor, x, {layer.axis: Span(read.start, read.stop)}) if groups > 1 or sums else x
        if dq is not None:
            own_input = editor.copy(dq, [own_input, *dq.inputs[1:]]).outputs[0]
        if sums:
            own_bias = bias if index == 0 else None
            if own_bias is None and layer.op == "Gemm" and editor.opset < since.GEMM_WITHOUT_BIAS:
                own_bias = editor.constant_like(layer.result, [0])
        else:
            own_bias = None if bias is None else weights.sliced(editor, bias, 0, written)
        own_groups = len(part) if groups > 1 else None
        result = editor.copy(node, [own_input, own_weight, own_bias], group=own_groups).outputs[0]
        for follower in followers:
            result = editor.copy(follower, [result, *follower.inputs[1:]]).outputs[0]
        results.append(result)
    editor.tagging({})
    joined = results[0] if sums else build.concat(editor, results, layer.axis)
    for result in results[1:] if sums else ():
        joined = editor.op("Add", joined, result)
    last = (followers or [node])[-1]
    editor.replace(last.outputs[0], joined)
    return last
