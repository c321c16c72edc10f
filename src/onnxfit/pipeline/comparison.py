"""Verifies any two models against each other."""

from __future__ import annotations

from onnxfit.graph import nodes, values
from onnxfit.graph.load import ModelSource
from onnxfit.layout import adapters
from onnxfit.pipeline import preparation, verification
from onnxfit.pipeline.preparation import Signature
from onnxfit.report import Verification
from onnxfit.runtime.session import Feeds


def compare(
    first: ModelSource,
    second: ModelSource,
    signature: Signature,
    data: Feeds | None,
    rtol: float | None,
    atol: float | None,
) -> Verification:
    """Inputs are made for the model whose interface was adapted, or else for the one with more fixed lengths."""
    a, b = preparation.prepare(first, Signature()), preparation.prepare(second, Signature())
    if len(adapters.recorded(a)) > len(adapters.recorded(b)):
        first, second, a, b = second, first, b, a
    names = [sorted(map(values.name, nodes.fed_inputs(model.graph))) for model in (a, b)]
    if names[0] != names[1]:
        return Verification(verification.DIFFERS, f"the inputs are {names[1]}, not {names[0]}")
    fixed = [sum(isinstance(d, int) for v in nodes.fed_inputs(m.graph) for d in values.dims(v) or ()) for m in (a, b)]
    adapted = len(adapters.recorded(b)) > len(adapters.recorded(a))
    front_source, front = (second, b) if adapted or fixed[1] > fixed[0] else (first, a)
    if signature.shapes:
        front = preparation.prepare(front_source, signature)
    try:
        with verification.as_given(first, a) as original:
            reference = verification.reference(original, a, front, data, rtol, atol)
    except verification.UnverifiableError as reason:
        return Verification(verification.UNVERIFIED, f"the models are unverified: {reason}")
    with verification.as_given(second, b) as candidate:
        return reference.check(candidate)
