"""Lines up two models by the tensors that both have."""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.qdq import quantization
from onnxfit.relations import Relation
from onnxfit.verifier.fingerprints import Fingerprints
from onnxfit.verifier.traits import Trait, Traits

# How many nodes before its Q a tensor may lie and still belong to the QDQ group.
_GROUP_DEPTH = 3


class Pairing:
    """A rewrite gives its result the name of the tensor that it replaces. Such a shared tensor is a joint.

    A piece is what computes one joint or output from the joints before it.
    """

    def __init__(self, original: ir.Model, candidate: ir.Model, found: Traits, relation: Relation) -> None:
        self.original = original
        self.candidate = candidate
        self.relation = relation
        self._old = _written(original)
        self._new = _written(candidate)
        adapted = relation.converted
        self.joints = {
            name
            for name in (self._old.keys() & self._new.keys()) - adapted
            if _can_join(self._old[name], self._new[name], found[name])
        }
        shared = {name: name for name in self.joints}
        self.old_prints = Fingerprints(original, shared | {name: f"old {name}" for name in adapted})
        self.new_prints = Fingerprints(candidate, shared | {name: f"new {name}" for name in adapted})
        self._adapted = adapted
        self._old.update((values.name(value), value) for value in original.graph.outputs)
        self._outputs = {values.name(value): value for value in candidate.graph.outputs}

    def rewritten_before(self, ends: Iterable[ir.Value]) -> list[str]:
        """The pieces that these values of the candidate depend on, and that are not written alike in both models."""
        reached = set(nodes.upstream(ends))
        return [
            name
            for name, value in (self._new | self._outputs).items()
            if value in reached and (name in self.joints or name in self._outputs) and self._differs(name, value)
        ]

    def _differs(self, name: str, new: ir.Value) -> bool:
        return name in self._adapted or self.old_prints.as_written(self._old[name]) != self.new_prints.as_written(new)


def _written(model: ir.Model) -> dict[str, ir.Value]:
    return {values.name(value): value for node in model.graph for value in nodes.results(node)}


def _can_join(old: ir.Value, new: ir.Value, found: Trait) -> bool:
    kind = values.dtype(old)
    if kind is None or kind is not values.dtype(new) or kind is ir.DataType.UNDEFINED:
        return False
    if kind.numpy().kind == "f":  # floats that no data went into are weights, and are best left inside their piece
        return Trait.DATA in found and not _is_about_to_be_quantized(old)
    return kind.numpy().kind in "biu" and not (kind in quantization.NARROW and Trait.DATA not in found)


def _is_about_to_be_quantized(value: ir.Value) -> bool:
    """Inside a QDQ group, a rewrite only has to keep the integers at its end."""
    if quantization.dq_of(value) is not None:
        return False
    for _ in range(_GROUP_DEPTH):
        if (reader := values.sole_reader(value)) is None or not reader.outputs:
            return False
        if quantization.is_q(reader):
            return True
        value = reader.outputs[0]
    return False
