"""The costs of a stock ONNX Runtime session on an x86-64 CPU."""

from __future__ import annotations

import bisect
import itertools
import math
import operator
from collections import defaultdict

import onnx_ir as ir

from onnxfit import linear
from onnxfit.analysis import blocked, liveness, measures, residency, times
from onnxfit.analysis.cost_model import BandedRun, CostModel
from onnxfit.analysis.liveness import Liveness
from onnxfit.analysis.residency import Residency
from onnxfit.graph import dims as symbolic
from onnxfit.graph import nodes, tags, values
from onnxfit.ops import families, maps, parameters, windows
from onnxfit.ops.maps import attention
from onnxfit.qdq import quantization
from onnxfit.qdq.groups import Group
from onnxfit.qdq.units import Unit
from onnxfit.shapes import infer

_FUSED_ACTIVATIONS = frozenset({"Relu", "Clip", "LeakyRelu", "Sigmoid", "HardSigmoid", "Tanh"})
_INTEGER_KERNELS = families.RESHAPING | {
    *("Conv", "MatMul", "Gemm", "Add", "Mul", "Concat", "Sigmoid", "LeakyRelu", "Softmax", "Where", "Split"),
    *("MaxPool", "AveragePool", "GlobalAveragePool", "Transpose", "Gather", "Slice"),
}
_READS_FROM_OUTSIDE = frozenset({("MatMul", 1), ("Gemm", 1), ("Gather", 0)})
_MULTI_HEAD = "com.microsoft:MultiHeadAttention"
_AFTER_THE_VALUES = 3
# Memory is estimated for the machine with the larger blocks.
_MACHINE = blocked.AVX512
_FLOAT_BYTES = 4
_INT32_BYTES = 4
_POINTER_BYTES = 8
# What a stock session holds for each byte of its live peak, since its arena fragments. Outside an enclosing Loop
# it also keeps the first run's tensors beside one block for all that later runs write there.
_PLAIN_FACTOR = 2.0
_BANDED_FACTOR = 1.5
_BLOCK_FACTOR = 1.0
# An enclosing Loop copies what it returns.
_ENCLOSED_RETURN_FACTOR = 1.5
_SESSION_BASE = 1 << 19
# For each byte of a weight inside a subgraph, of which a session keeps the stored form as well.
_BODY_WEIGHT_FACTOR = 1.3


class OnnxRuntimeCpu(CostModel):
    split_overhead = 1.0
    gains_from_enclosure = True
    is_measurable = True
    blocked_machines = (blocked.AVX2, blocked.AVX512)

    def slow_kernel_time(self, node: ir.Node) -> float:
        if _keeps_blocks(node):
            return 0
        if infer.is_sound(node) and (conv := linear.plain_conv(node)) is not None:
            return blocked.Kernel.of(conv).unfolding_time() * measures.positions(node.outputs[0])
        return super().slow_kernel_time(node) or times.beyond_bytes(node)

    def stays_outside(self, weight: ir.Value) -> bool:
        """A session packs a matrix for any graph that reads it, but blocks a convolution's only in its own."""
        is_matrix = values.dtype(weight) is ir.DataType.FLOAT and values.rank(weight) == 2
        return is_matrix and all((nodes.op(reader), index) in _READS_FROM_OUTSIDE for reader, index in weight.uses())

    def run_bytes(self, graph: ir.Graph) -> int:
        """What a stock session adds to its process by running the model."""
        body = tags.enclosed(graph)
        run = liveness.liveness(graph if body is None else body, self)
        if not any(tags.LOOP in node.metadata_props for node in graph):
            return math.ceil(_PLAIN_FACTOR * _peak_with_kept_buffers(run)) + _SESSION_BASE
        stored = _weight_bytes(nodes.graphs(graph)[1:])
        if not any(unit.node.metadata_props.get(tags.LOOP) == tags.BANDS for unit in run.units):
            return self.banded_bytes(BandedRun(run.peak, 0, 0, stored, is_enclosed=True))
        joins = [
            join
            for value in run.spans
            if value.is_graph_output() and (join := nodes.source(value, "ConcatFromSequence"))
        ]
        returned = {value for join in joins for value in (nodes.required(join), join.outputs[0])}
        outer = [v for v in run.spans if not v.is_graph_output() and values.dtype(v) is not None]
        peak = max(map(operator.sub, run.live, run.bytes_of(returned)))
        held = sum(run.sizes[value] for value in returned)
        return self.banded_bytes(BandedRun(peak, max(run.bytes_of(outer)), held, stored, is_enclosed=body is not None))

    def enclosed_bytes(self, graph: ir.Graph) -> int:
        peak = liveness.liveness(graph, self).peak
        returned = sum(map(self.size, graph.outputs))  # stacked by the Loop, beside the body's own
        stored = _weight_bytes(nodes.graphs(graph)[1:]) + self.copied_bytes(graph.initializers.values())
        return self.banded_bytes(BandedRun(peak + returned, 0, 0, stored, is_enclosed=True))

    def banded_bytes(self, bands: BandedRun) -> int:
        if bands.is_enclosed:
            apart = _ENCLOSED_RETURN_FACTOR * bands.returned
        else:
            apart = bands.returned + _BLOCK_FACTOR * bands.outer_peak
        weights = _BODY_WEIGHT_FACTOR * bands.body_weights
        return math.ceil(_BANDED_FACTOR * bands.live_peak + apart + weights) + _SESSION_BASE

    def owner(self, value: ir.Value) -> ir.Value:
        if (producer := value.producer()) is None or value.is_graph_output():
            return value
        if (earlier := residency.earlier_in_gelu(producer)) is not None:
            return earlier
        if nodes.op(producer) == "Add" and values.dims(producer.inputs[0]) == values.dims(producer.inputs[1]):
            summed_into = (x for x in nodes.present(producer) if _is_blocked_conv(nodes.private_source(x, "Conv")))
            return next(summed_into, value)
        fused = nodes.op(producer) in _FUSED_ACTIVATIONS and nodes.private_source(producer.inputs[0], "Conv", "Add")
        return nodes.required(producer) if fused or producer.op_type in families.RESHAPING else value

    def size(self, value: ir.Value) -> int:
        is_blocked = _is_blocked_conv(self.owner(value).producer()) and not self._leaves_blocks(value)
        return _blocked_bytes(value) if is_blocked else super().size(value)

    def _leaves_blocks(self, value: ir.Value) -> bool:
        while (reader := values.sole_reader(value)) is not None and self.owner(reader.outputs[0]) is value:
            if not _keeps_blocks(reader):
                return True
            value = reader.outputs[0]
        return value.is_graph_output() or not all(map(_keeps_blocks, value.consumers()))

    def scratch(self, unit: Unit) -> int:
        node = unit.node
        op = nodes.op(node)
        if op == "Loop":  # every step's scan outputs are kept until they have been stacked
            return sum(map(self.size, node.outputs[len(node.inputs) - 2 :]))
        if unit.group is not None and _runs_in_float(unit.group):
            real = (*(dq.outputs[0] for dq in unit.group.dqs), *nodes.results(node))
            return sum(map(values.nominal_bytes, real)) + _unfolded(node, _FLOAT_BYTES)
        if op == "QLinearConv" or (op == "Conv" and unit.group is not None):
            return _integer_conv(node)
        if _is_blocked_conv(node):
            return self._reordering(node)
        if op in families.SOFTMAX and not _is_over_last_axis(node):
            return 2 * self.size(node.outputs[0])  # it transposes the axis to the end and back
        if op in ("Attention", _MULTI_HEAD):
            return _held_scores(node)
        return _unfolded(node, _FLOAT_BYTES)

    def _reordering(self, conv: ir.Node) -> int:
        """Beside an op that does not take blocks, the input or the output is there in both layouts for a moment."""
        x = nodes.required(conv)
        y = conv.outputs[0]
        plain_in = residency.residency(conv, _MACHINE) is Residency.BLOCKED and not _keeps_blocks(x.producer())
        freed = self.size(x) if values.use_count(x) == 1 and x.producer() is not None else 0
        before = plain_in * (self.size(x) - (self.size(y) if freed else 0))
        if not self._leaves_blocks(y):
            return max(0, before)
        return max(before, _blocked_bytes(y) - min(freed, self.size(y)))


def _weight_bytes(graphs: list[ir.Graph]) -> int:
    return sum(values.nominal_bytes(value) for graph in graphs for value in graph.initializers.values())


def _held_scores(node: ir.Node) -> int:
    """Only MultiHeadAttention with no mask or cache works in blocks. A mask that is not yet floats is written out."""
    described = maps.index_map(node) if infer.is_sound(node) else None
    scores = None if described is None else attention.scores(node, described)
    is_causal = nodes.attribute(node, "is_causal") or nodes.attribute(node, "unidirectional")
    others = [value for value in node.inputs[_AFTER_THE_VALUES:] if value is not None and values.rank(value) != 1]
    if scores is None or (nodes.op(node) == _MULTI_HEAD and not is_causal and not others):
        return 0
    batch, heads, queries, keys = map(symbolic.nominal, scores)
    writes_mask = is_causal or any(values.dtype(value) not in families.FLOATS for value in others)
    return _FLOAT_BYTES * batch * (heads + bool(writes_mask)) * queries * keys


def _is_over_last_axis(softmax: ir.Node) -> bool:
    rank = values.rank(softmax.outputs[0])
    return rank is not None and parameters.softmax_axes(softmax) == [rank - 1]


def _blocked_bytes(value: ir.Value) -> int:
    channels = values.nominal_shape(value)[1]
    return values.nominal_bytes(value) // max(channels, 1) * _MACHINE.padded(channels)


def _peak_with_kept_buffers(run: Liveness) -> int:
    """A freed buffer stays allocated until the next tensor of the same shape takes it."""
    freed: defaultdict[object, list[int]] = defaultdict(list)
    changes = [0] * (len(run.live) + 2)
    for value, (first, last) in run.spans.items():
        ends = freed[values.dtype(value), values.dims(value)]
        if earlier := bisect.bisect_left(ends, first):
            changes[ends.pop(earlier - 1) + 1] += run.sizes[value]
            changes[first] -= run.sizes[value]
        bisect.insort(ends, last)
    return max(map(operator.add, run.live, itertools.accumulate(changes)), default=0)


def _is_blocked_conv(node: ir.Node | None) -> bool:
    return node is not None and nodes.op(node) == "Conv" and _keeps_blocks(node)


def _keeps_blocks(node: ir.Node | None) -> bool:
    return residency.keeps_blocks(node, _MACHINE)


def _runs_in_float(group: Group) -> bool:
    """int8 activations get integer kernels only where a Q feeds exactly one DQ, which the session makes uint8."""
    if nodes.op(group.target) not in _INTEGER_KERNELS or group.input_type(0) not in quantization.EIGHT_BIT:
        return True
    if group.input_type(0) is ir.DataType.UINT8:
        return False
    for value in (nodes.required(group.dqs[0]), *(q.outputs[0] for q in group.qs)):
        dq = values.sole_reader(value)
        if (
            not quantization.q_of(value)
            or dq is None
            or not quantization.is_dq(dq)
            or values.use_count(dq.outputs[0]) > 1
        ):
            return True
    return False


def _unfolded(node: ir.Node, element_bytes: int) -> int:
    """A convolution that runs as a matrix product first copies each window to a column."""
    if nodes.op(node) not in ("Conv", "QLinearConv", "ConvTranspose"):
        return 0
    if nodes.op(node) != "ConvTranspose" and (windows.is_pointwise(node) or element_bytes > 1):
        return 0  # a float one does so a few columns at a time
    image = nodes.required(node) if nodes.op(node) == "ConvTranspose" else node.outputs[0]
    window = math.prod(values.nominal_shape(windows.weight_of(node))[1:])
    return element_bytes * window * math.prod(values.nominal_shape(image)[2:])


def _integer_conv(node: ir.Node) -> int:
    """A depthwise one keeps a pointer for each tap; the others sum into an int32 copy of the output."""
    weight = values.nominal_shape(windows.weight_of(node))
    output = values.nominal_shape(node.outputs[0])
    if weight[1] == 1 and nodes.attribute(node, "group", 1) > 1:
        return _POINTER_BYTES * math.prod(weight[2:]) * math.prod(output[2:])
    return _INT32_BYTES * math.prod(output[1:]) + _unfolded(node, 1)
