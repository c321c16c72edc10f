"""Tables of models on which a pass fires, each with the small edits that have to stop it.

A constant is written in place, as Python between backticks: an array, or a shape to fill with seeded floats.
The outputs are `y` and, if the model has one, `z`.
"""

import re
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import onnx
import pytest

import onnxfit
from support.models import assert_same_outputs, draw, parse, run

_IN_CONSTANTS = {
    "np": np,
    "inf": np.inf,
    "f16": np.float16,
    "f32": np.float32,
    "f64": partial(np.array, dtype=np.float64),
}
_IN_CONSTANTS |= {"i8": np.int8, "u8": np.uint8, "u16": np.uint16, "i32": np.int32}


@dataclass(frozen=True)
class Fires:
    """`text` is "inputs: nodes". Each miss has edits, "old => new", separated by semicolons."""

    name: str
    text: str
    misses: dict[str, str]
    opset: int = 21
    step: float = 0.0
    options: dict = field(default_factory=dict)

    def model(self, edits=""):
        text = self.text
        for old, new in (map(str.strip, edit.split("=>")) for edit in edits.split(";") if edit):
            assert old in text
            text = text.replace(old, new)
        constants = {source: f"k{index}" for index, source in enumerate(dict.fromkeys(re.findall("`(.*?)`", text)))}
        inputs, body = re.sub("`(.*?)`", lambda found: f"${constants[found[1]]}", text).split(":", 1)
        outputs = "y, z" if re.search(r"\bz\b", body) else "y"
        weights = {name: eval(source, _IN_CONSTANTS) for source, name in constants.items()}
        model = parse(f"g ({inputs}) => ({outputs}) {{ {body} }}", self.opset, **weights)
        for output, array in zip(model.graph.output, run(model, draw(model))):  # which also shows that it is valid
            kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            output.type.CopyFrom(onnx.helper.make_tensor_type_proto(kind, [None] * array.ndim))
        return model

    def check(self, miss):
        model = self.model(self.misses.get(miss, ""))
        result = onnxfit.optimize(model, verify=False, only=self.name, **self.options)
        assert result.report.rolled_back == []
        applied = sum(record.applied for record in result.report.passes if record.name == self.name)
        assert bool(applied) == (miss is None)
        if applied:
            assert_same_outputs(model, result.model, self.step)


def each_case(table):
    """Parametrizes a test by `case` and `miss`, which is None for the model that fires."""
    cases = [pytest.param(c, miss, id=f"{c.name}: {miss or 'fires'}") for c in table for miss in (None, *c.misses)]
    return pytest.mark.parametrize(("case", "miss"), cases)
