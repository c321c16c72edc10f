"""Linear layers that exporters of channels-last models leave where a convolution was meant."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.layout import equivalents
from onnxfit.linear import LinearLayer
from onnxfit.ops import families, ranks
from onnxfit.rewrite import biases, build, patterns
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.optimizer import Context, Decision, Declined, NodeOptimizer, Rule, Selection, Stage

_LONGEST_SEARCH = 16


class PixelLayers(NodeOptimizer):
    """Writes a MatMul on a pooled image as a 1x1 Conv.

    One pixel moves no bytes in either layout, so the cut has no reason to change it. But runtimes fuse a Conv with
    its bias and its activation, and the Reshapes on either side cancel.
    """

    name = "pixel-layers"
    stage = Stage.LAYOUT

    def rules(self) -> Mapping[str, Rule]:
        return {"MatMul": _pooled_matmul}


def _pooled_matmul(node: ir.Node, context: Context) -> Decision:
    x = nodes.required(node)
    pixel = values.dims(x)
    if pixel is None or len(pixel) != ranks.PICTURE or pixel[1:3] != (1, 1) or (layer := LinearLayer.of(node)) is None:
        return None
    if not values.is_constant(layer.weight) or 0 in layer.shape or not _was_channels_first(x):
        return None
    if values.dtype(x) not in equivalents.CONV_TYPES or not context.can_write("Conv", "Reshape"):
        return Declined(node, "the target has no Conv for its type")
    if layer.is_shared:
        return Declined(node, "its weight is shared, and would be stored twice")
    batch = pixel[0]
    adder = values.sole_reader(node.outputs[0])
    pair = patterns.with_constant(adder) if adder is not None and nodes.op(adder) == "Add" else None
    bias = pair.constant if pair is not None and biases.is_bias(pair.constant, node.outputs[0]) else None

    def write(editor: Editor) -> ir.Value:
        image = build.reshape(editor, x, (batch, layer.inputs, 1, 1))
        vector = None if bias is None else biases.as_vector(editor, bias)
        product = layer.as_conv(editor, image, vector)
        return build.reshape(editor, product, (batch, 1, 1, layer.outputs))

    return Selection.replacing(node if adder is None or bias is None else adder, write)


def _was_channels_first(value: ir.Value) -> bool:
    """Whether the pixel comes from one of shape [N, C, 1, 1], through nothing but elementwise ops."""
    for _ in range(_LONGEST_SEARCH):
        if (turn := nodes.source(value, "Transpose", *families.RESHAPING)) is not None:
            before = values.dims(turn.inputs[0])
            return before is not None and len(before) == ranks.PICTURE and before[2:] == (1, 1)
        step = nodes.source(value, *families.ELEMENTWISE)
        variables = [] if step is None else [x for x in nodes.present(step) if not values.is_constant(x)]
        if not variables:
            return False
        value = variables[0]
    return False
