"""Writes small models, runs them on ONNX Runtime, and checks a result against its original."""

import re

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import onnxfit

# The newest that tests are written for. A higher one stands for an opset that nothing knows.
NEWEST_OPSET = 29
IS_OLDEST_RUNTIME = ort.__version__.startswith("1.22.")


def parse(text, opset=21, **weights):
    """ONNX text. `$name` is a weight: an array, or a shape to fill with seeded floats."""
    if onnx.defs.onnx_opset_version() < opset <= NEWEST_OPSET:
        pytest.skip(f"this onnx does not have opset {opset}")
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1, "vendor": 1, "local": 1]>\n'
    model = onnx.parser.parse_model(header + text.replace("$", ""))
    used = {node.domain for node in all_nodes(model.graph)} | {""}
    kept = [entry for entry in model.opset_import if entry.domain in used]
    del model.opset_import[:]
    model.opset_import.extend(kept)
    rng = np.random.default_rng(0)
    for name in dict.fromkeys(re.findall(r"\$(\w+)", text)):
        weight = weights[name]
        array = rng.standard_normal(weight).astype(np.float32) if isinstance(weight, tuple) else np.asarray(weight)
        array = array.astype(np.float32) if isinstance(weight, float) else array
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def all_nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from all_nodes(attribute.g)


def ops(result, *, without=()):
    """The ops of a result or a model, those in subgraphs included. Q and DQ are spelled short."""
    model = getattr(result, "model", result)
    short = {"QuantizeLinear": "Q", "DequantizeLinear": "DQ"}
    names = (short.get(node.op_type, node.op_type) for node in all_nodes(model.graph))
    return [name for name in names if name not in without]


def declined(result, name):
    return " | ".join(f.reason for record in result.report.passes if record.name == name for f in record.declined)


def session(model, stock=False):
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    if not stock:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return ort.InferenceSession(source, options, providers=["CPUExecutionProvider"], enable_fallback=0)


def run(model, feeds):
    return session(model).run(None, feeds)


def draw(model, seed=0, lengths=None):
    rng, feeds, lengths = np.random.default_rng(seed), {}, dict(lengths or {})
    stored = {tensor.name for tensor in model.graph.initializer}
    for value in (value for value in model.graph.input if value.name not in stored):
        kind = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        dims = value.type.tensor_type.shape.dim
        shape = [lengths.setdefault(d.dim_param, 2 + seed + len(lengths)) if d.dim_param else d.dim_value for d in dims]
        if kind.kind == "b":
            feeds[value.name] = np.full(shape, seed % 2 == 0)
        elif kind.kind in "iu":
            feeds[value.name] = np.asarray(rng.integers(-128 if kind.kind == "i" else 0, 128, shape), kind)
        else:
            feeds[value.name] = np.asarray(rng.standard_normal(shape), kind)
    return feeds


def assert_same_outputs(original, result, step=0.0, lengths=None):
    """`step` is how far a quantized output may move."""
    before, after = session(original), session(result)
    assert [output.name for output in before.get_outputs()] == [output.name for output in after.get_outputs()]
    for seed in range(2):
        feeds = draw(original, seed, lengths)
        for want, got in zip(before.run(None, feeds), after.run(None, feeds)):
            assert (got.shape, got.dtype) == (want.shape, want.dtype)
            largest = np.abs(want[np.isfinite(want)].astype(float)).max(initial=1)
            allowed = 1.001 * step or (1e-2 if want.dtype == np.float16 else 1e-5) * largest
            np.testing.assert_allclose(got.astype(float), want.astype(float), rtol=0, atol=allowed, equal_nan=False)


def fit(model, opset=21, *, weights=None, step=0.0, lengths=None, **options):
    """Optimizes unverified, then checks validity, equal outputs, and that a second run changes nothing."""
    model = parse(model, opset, **(weights or {})) if isinstance(model, str) else model
    result = onnxfit.optimize(model, verify=False, **options)
    assert result.report.rolled_back == []
    onnx.checker.check_model(result.model, full_check=True)
    assert_same_outputs(model, result.model, step, lengths)
    assert onnxfit.optimize(result.model, verify=False, **options).model == result.model
    return result
