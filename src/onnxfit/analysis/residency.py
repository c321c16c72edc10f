"""Which nodes a stock ONNX Runtime session runs in its blocked layout, as its NchwcTransformer decides."""

from __future__ import annotations

import enum

import onnx_ir as ir

from onnxfit import linear
from onnxfit.analysis import measures
from onnxfit.analysis.blocked import ALIGNMENT, Kernel, Machine
from onnxfit.analysis.measures import CHANNEL_AXIS, HEIGHT_AXIS
from onnxfit.graph import dims, nodes, values
from onnxfit.ops import families, parameters, ranks, since
from onnxfit.rewrite import patterns
from onnxfit.shapes import infer

ACTIVATIONS = ("Relu", "Sigmoid", "Tanh", "HardSigmoid", "HardSwish", "Gelu", "com.microsoft:Gelu")
POOLS = ("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool")
_SCALAR_ARITHMETIC = ("Add", "Mul", "Div")
# In a spelled-out Gelu: the Erf, an Add and two Muls.
_NODES_FROM_ERF = 4


class Residency(enum.Enum):
    PLAIN = enum.auto()
    BLOCKED = enum.auto()
    ENTERS = enum.auto()  # reads a plain tensor and writes a blocked one
    FOLLOWS = enum.auto()  # blocked if all its operands are


def is_image(value: ir.Value) -> bool:
    """Whether the value is one that could be held in blocks.

    Not what a DQ writes: the runtime would quantize the weights of a new Conv that reads it.
    """
    if nodes.source(value, *families.DEQUANTIZE) is not None:
        return False
    has_form = values.rank(value) == ranks.PICTURE and measures.length(value) is not None
    return has_form and measures.is_float(value) and not values.is_constant(value)


def has_pixels(x: ir.Value) -> bool:
    """Whether the value is an image whose height and width are never 0. A Conv or a pool refuses any other."""
    return is_image(x) and all(map(dims.never_zero, values.known_dims(x)[HEIGHT_AXIS:]))


def can_scale(x: ir.Value) -> bool:
    """Whether `linear.scaled` would run in blocks."""
    return has_pixels(x) and values.nominal_shape(x)[CHANNEL_AXIS] % ALIGNMENT == 0


def images(node: ir.Node) -> list[ir.Value]:
    return list(dict.fromkeys(filter(is_image, nodes.present(node))))


def residency(node: ir.Node, machine: Machine) -> Residency:
    op = nodes.op(node)
    operands = images(node)
    if not operands or len(nodes.results(node)) != 1 or not is_image(node.outputs[0]):
        return Residency.PLAIN
    if (conv := linear.plain_conv(node)) is not None:
        kernel = Kernel.of(conv)
        if machine.reads_blocks(kernel):
            return Residency.BLOCKED
        return Residency.ENTERS if machine.writes_blocks(kernel) else Residency.PLAIN
    fills_blocks = all(machine.fills_blocks(values.nominal_shape(value)[CHANNEL_AXIS]) for value in operands)
    if op in POOLS:
        return Residency.BLOCKED if fills_blocks else Residency.PLAIN
    if op == "Concat":
        follows = fills_blocks and parameters.axis_of(node) == CHANNEL_AXIS and all(map(is_image, nodes.present(node)))
    else:
        follows = _follows(node)
    return Residency.FOLLOWS if follows else Residency.PLAIN


def keeps_blocks(node: ir.Node | None, machine: Machine) -> bool:
    """Whether the node can write blocks.

    A Concat often has one plain operand, such as a ConvTranspose's result, and then takes them all plain.
    """
    if node is None or not infer.is_sound(node) or residency(node, machine) is Residency.PLAIN:
        return False
    if nodes.op(node) != "Concat":
        return True
    writers = (value.producer() for value in nodes.present(node))
    return all(writer and (nodes.op(writer) == "Concat" or keeps_blocks(writer, machine)) for writer in writers)


def meets_blocks(image: ir.Value, machine: Machine) -> bool:
    """Whether the image's writer or one of its readers can run in blocks."""
    neighbours = [node for node in (image.producer(), *image.consumers()) if node is not None and infer.is_sound(node)]
    return any(residency(node, machine) is not Residency.PLAIN for node in neighbours)


def can_end_conv(node: ir.Node) -> bool:
    """Whether the runtime would fuse the node into a Conv before it."""
    return nodes.op(node) == "LeakyRelu" or (nodes.op(node) == "Clip" and parameters.clip_bounds(node) is not None)


def _follows(node: ir.Node) -> bool:
    op = nodes.op(node)
    operands = nodes.present(node)
    if op in ("Add", "Sum", "Mul"):
        # Only a sum may broadcast, and not along the channels.
        forms = {values.dims(value) if op == "Mul" else measures.length(value) for value in operands}
        return all(map(is_image, operands)) and len(forms) == 1
    if op in families.RESIZE:
        is_fixed = all(map(values.is_constant, operands[1:]))
        return is_fixed and whole_factors(node) is not None and has_blocked_modes(node)
    if op == "BatchNormalization":
        return all(map(values.is_constant, operands[1:]))
    if can_end_conv(node):
        return linear.plain_conv(nodes.private_source(operands[0], "Conv")) is not None
    return op in ACTIVATIONS


def whole_factors(resize: ir.Node) -> list[float] | None:
    """The factors of a Resize that enlarges only height and width, each by a whole number."""
    scales = parameters.resize_scales(resize)
    if scales is None or scales[:2] != [1, 1] or nodes.attribute(resize, "antialias"):
        return None
    return scales if all(scale >= 1 and float(scale).is_integer() for scale in scales) else None


def has_blocked_modes(resize: ir.Node) -> bool:
    mode = nodes.attribute(resize, "mode", "nearest")
    if nodes.opset(resize) < since.RESIZE_MODES:
        return mode in ("nearest", "linear")
    coordinates = nodes.attribute(resize, "coordinate_transformation_mode", "half_pixel")
    if mode == "nearest":
        return (coordinates, nodes.attribute(resize, "nearest_mode")) == ("asymmetric", "floor")
    return mode == "linear" and coordinates in ("asymmetric", "align_corners", "half_pixel")


def fused_gates(graph: ir.Graph) -> set[ir.Node]:
    """The nodes of each spelled-out `x * gate(x)`, such as Gelu, which the runtime fuses only while it is whole."""
    found: set[ir.Node] = set()
    for node in graph:
        if nodes.op(node) == "Erf":
            found.update(_around_erf(node))
        elif nodes.op(node) == "Sigmoid" and (factor := nodes.private_source(node.inputs[0], "Mul")) is not None:
            scaled = patterns.with_scalar(factor)
            product = values.sole_reader(node.outputs[0])
            if scaled is None or product is None:
                continue
            if nodes.op(product) == "Mul" and scaled.variable in product.inputs:
                found.add(factor)
    return found


def earlier_in_gelu(node: ir.Node) -> ir.Value | None:
    """For the Erf of a spelled-out Gelu and the nodes after it: the operand that comes from the node before."""
    if nodes.op(node) == "Erf":
        return node.inputs[0] if nodes.private_source(node.inputs[0], "Mul", "Div") else None
    return next((x for x in nodes.present(node) if nodes.op(node) in _SCALAR_ARITHMETIC and _comes_from_erf(x)), None)


def _comes_from_erf(value: ir.Value | None, steps: int = _NODES_FROM_ERF - 1) -> bool:
    source = nodes.private_source(value, "Erf", *_SCALAR_ARITHMETIC) if steps else None
    return source is not None and (
        nodes.op(source) == "Erf" or any(_comes_from_erf(x, steps - 1) for x in source.inputs)
    )


def _around_erf(erf: ir.Node) -> list[ir.Node]:
    """For `0.5 * x * (1 + Erf(x / sqrt(2)))`, with the factors in any order."""
    members = [erf]
    while len(members) < _NODES_FROM_ERF and (reader := values.sole_reader(members[-1].outputs[0])) is not None:
        if nodes.op(reader) not in _SCALAR_ARITHMETIC:
            break
        members.append(reader)
    sources = [nodes.private_source(value, "Mul", "Div") for member in members for value in member.inputs]
    return members + [source for source in sources if source is not None and patterns.with_scalar(source)]
