"""Verifies any two models against each other."""

from __future__ import annotations

from dataclasses import dataclass, replace

import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.graph.load import ModelSource
from onnxfit.layout import adapters
from onnxfit.pipeline import preparation, verification
from onnxfit.pipeline.preparation import Signature
from onnxfit.report import Verification
from onnxfit.runtime import child
from onnxfit.verifier import checking
from onnxfit.verifier.reference import Options, UnverifiableError, reference
from onnxfit.verifier.verdicts import DIFFERS


@dataclass(frozen=True)
class _Side:
    source: ModelSource
    model: ir.Model

    @property
    def adapters(self) -> int:
        return len(adapters.recorded(self.model))

    @property
    def inputs(self) -> dict[str, ir.Value]:
        return {values.name(value): value for value in nodes.fed_inputs(self.model.graph)}


def compare(first: ModelSource, second: ModelSource, signature: Signature, options: Options) -> Verification:
    """The second has to take whatever the first does. If one's interface was adapted, inputs are made for that one."""
    child.shared().start()
    sides = [_Side(source, preparation.prepare(source, Signature())) for source in (first, second)]
    old, new = sorted(sides, key=lambda side: side.adapters)
    if old.inputs.keys() != new.inputs.keys():
        return Verification(DIFFERS, f"the inputs are {sorted(new.inputs)}, not {sorted(old.inputs)}")
    is_adapted = new.adapters > old.adapters
    front = new if is_adapted else old
    pinned = preparation.prepare(front.source, signature) if signature.shapes else front.model
    if not is_adapted:
        old = replace(old, model=pinned)
        if options.data is None and (lost := _lost_length(old, new)) is not None:
            return Verification(DIFFERS, f"{lost}; to compare them at one size, pass --input-shape")
    try:
        with (
            verification.as_reference(old.source, old.model, new.model) as original,
            reference(original, pinned, options) as held,
            verification.as_given(new.source, new.model) as candidate,
        ):
            found = checking.check(held, candidate)
    except UnverifiableError as reason:
        found = verification.unverifiable(reason)
    return verification.about("the models are", found)


def _lost_length(old: _Side, new: _Side) -> str | None:
    for name, value in old.inputs.items():
        before = values.dims(value)
        after = values.dims(new.inputs[name])
        if before is not None and after is not None:
            for axis, (was, now) in enumerate(zip(before, after)):
                if isinstance(now, int) and not isinstance(was, int):
                    return f"axis {axis} of input '{name}' is dynamic in the first model, and {now} in the second"
    return None
