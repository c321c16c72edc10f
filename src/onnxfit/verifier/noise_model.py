"""A twin of a model that makes rounding errors on purpose. How far its outputs move is the noise floor.

Every op that rounds is noisy, not only the inputs, so the floor also holds for a model that takes token ids.
"""

from __future__ import annotations

import itertools
from functools import partial

import onnx_ir as ir

from onnxfit.graph import nodes, normalize, values
from onnxfit.ops import families
from onnxfit.verifier import traits
from onnxfit.verifier.surgery import Copy
from onnxfit.verifier.traits import Trait, Traits

_FLOAT = ir.DataType.FLOAT

# Relative errors. float32's is 40 units in the last place: what a dot product of a few thousand terms can gather.
_SINGLE = 5e-6
_HALF = 1e-3
# The error of a longer sum grows with the root of its length.
_ORDINARY_SUM = 1024
# Before a choice, enough to flip every tie that a real error could, and others beside it.
_BEFORE_CHOICE = 5e-5
_BEFORE_DYNAMIC_QUANTIZATION = 1e-3
_SHARE_OF_STEP = 0.05
# Runtimes compute a Sigmoid as 0.5 + f(x), so its error near 0 is that of 0.5.
_SIGMOID_ERROR = 1.2e-7
# ONNX Runtime has no RandomUniformLike from this opset on.
_OPSET_WITHOUT_RANDOM_KERNELS = 22
_DIGITS = 3
# Primes. A seed is a float32, so it has to stay below 2^24.
_SEED_SPACING = 7919
_SEED_MODULUS = 16_777_213

_NEVER_ROUND = (
    families.MOVING
    | families.DEQUANTIZE
    | {"Concat", "Pad", "Where", "Compress", "Dropout", "If", "Loop", "Scan"}
    | {"Relu", "Clip", "Abs", "Neg", "Max", "Min", "MaxPool", "GlobalMaxPool", "ReduceMax", "ReduceMin", "TopK"}
)
_SUMS = families.REDUCE | families.GLOBAL_POOL
_NORMALIZES_PLANES = frozenset({"InstanceNormalization", "GroupNormalization", "MeanVarianceNormalization"})


def with_noise(model: ir.Model, found: Traits) -> ir.Model:
    """Each run of a session draws new errors, and each session the same ones."""
    adder = _NoiseAdder(model, found)
    adder.add_noise()
    return adder.copy.model


class _NoiseAdder:
    def __init__(self, model: ir.Model, found: Traits) -> None:
        self.copy = Copy(model)
        self._seeds = itertools.count(1)
        # Floats that come from shapes alone often become lengths again, so they stay exact.
        self._types = {
            value: kind
            for name, value in self.copy.named.items()
            if Trait.DATA in found[name] and (kind := values.dtype(value)) in families.FLOATS
        }

    def add_noise(self) -> None:
        graph = self.copy.model.graph
        members = list(nodes.walk(graph))
        for node in members:
            self._dither_inputs(node)
        for value in graph.inputs:
            if value in self._types:
                self.copy.alter_value(value, partial(self._with_rounding_error, writer=None))
        for node in members:
            if nodes.op(node) not in _NEVER_ROUND:
                for value in filter(self._types.__contains__, node.outputs):
                    self.copy.alter_value(value, partial(self._with_rounding_error, writer=node))

    def _dither_inputs(self, node: ir.Node) -> None:
        for index, value in enumerate(node.inputs):
            if value is None or value not in self._types:
                continue
            if index == 0 and traits.quantizes(node):
                self.copy.alter_input(node, index, partial(self._before_quantizing, quantizer=node))
            elif traits.decides(node):
                error = self.copy.constant(max(_BEFORE_CHOICE, self._precision(value)))
                self.copy.alter_input(node, index, partial(self._with_relative_error, error=error))

    def _before_quantizing(self, x: ir.Value, quantizer: ir.Node) -> ir.Value:
        step = values.array(quantizer.inputs[1]) if nodes.op(quantizer) in families.QUANTIZE else None
        if step is None or step.size != 1:
            return self._with_relative_error(x, self.copy.constant(_BEFORE_DYNAMIC_QUANTIZATION))
        reach = _SHARE_OF_STEP * abs(float(step.item()))
        return self._plus(x, self._uniform(x, -reach, reach))

    def _with_rounding_error(self, x: ir.Value, writer: ir.Node | None) -> ir.Value:
        error = self.copy.constant(self._precision(x))
        op = None if writer is None else nodes.op(writer)
        if writer is not None and self._types[x] is _FLOAT and (op in _SUMS or op in _NORMALIZES_PLANES):
            error = self.copy.op("Mul", error, self._growth_of_error(writer))
        moved = self._with_relative_error(x, error)
        if op == "Sigmoid":
            self._types[moved] = self._types[x]
            return self._plus(moved, self._uniform(x, 0.0, _SIGMOID_ERROR))
        return moved

    def _growth_of_error(self, summing: ir.Node) -> ir.Value:
        """Computed by the twin, since lengths may be dynamic."""
        op = self.copy.op
        data = nodes.required(summing)
        if nodes.op(summing) in _SUMS:
            sums = op("Cast", op("Size", summing.outputs[0]), to=_FLOAT)
        else:
            sums = op("Cast", op("Size", nodes.present(summing)[-1]), to=_FLOAT)  # one bias for each plane
        one = self.copy.constant(1)
        terms = op("Div", op("Cast", op("Size", data), to=_FLOAT), op("Max", sums, one))
        return op("Sqrt", op("Max", op("Div", terms, self.copy.constant(_ORDINARY_SUM)), one))

    def _with_relative_error(self, x: ir.Value, error: ir.Value) -> ir.Value:
        """Whole numbers stay: they are masks, counts and fills, which no order of arithmetic changes."""
        op = self.copy.op
        single = self._as_single(x)
        is_fraction = op("Cast", op("Greater", single, op("Floor", single)), to=_FLOAT)
        noise = op("Mul", op("Mul", self._uniform(x, -1.0, 1.0), error), is_fraction)
        return op("Mul", x, self._like(x, op("Add", noise, self.copy.constant(1))))

    def _plus(self, x: ir.Value, noise: ir.Value) -> ir.Value:
        return self.copy.op("Add", x, self._like(x, noise))

    def _uniform(self, x: ir.Value, low: float, high: float) -> ir.Value:
        op = self.copy.op
        constant = self.copy.constant
        if normalize.default_opset(self.copy.model) < _OPSET_WITHOUT_RANDOM_KERNELS:
            return op("RandomUniformLike", self._as_single(x), low=low, high=high, seed=float(self._seed()))
        # A Dropout of half keeps an element, doubled, or drops it. So each gives one binary digit.
        shape = op("Shape", x)
        noise = constant(low + (high - low) / 2 ** (_DIGITS + 1))
        for digit in range(1, _DIGITS + 1):
            worth = op("Expand", constant((high - low) / 2 ** (digit + 1)), shape)
            noise = op("Add", noise, op("Dropout", worth, constant(0.5), constant(True, bool), seed=self._seed()))
        return noise

    def _seed(self) -> int:
        """The runtime's generator is linear, so neighbouring seeds would start with the same numbers."""
        return next(self._seeds) ** 2 * _SEED_SPACING % _SEED_MODULUS

    def _as_single(self, x: ir.Value) -> ir.Value:
        return x if self._types[x] is _FLOAT else self.copy.op("Cast", x, to=_FLOAT)

    def _like(self, x: ir.Value, single: ir.Value) -> ir.Value:
        return single if self._types[x] is _FLOAT else self.copy.op("Cast", single, to=self._types[x])

    def _precision(self, x: ir.Value) -> float:
        return _HALF if self._types[x] in traits.HALF_TYPES else _SINGLE
