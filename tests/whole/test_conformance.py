"""The operator cases that the onnx package generates, put through `optimize` unverified, three ways."""

import functools
import random
import warnings

import numpy as np
import onnx
import pytest
from support.models import session

import onnxfit

SHARDS = 8
SAMPLE = 250


@functools.cache
def cases():
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return sorted(load_model_tests(kind="node"), key=lambda case: case.name)


def as_array(item):
    if isinstance(item, onnx.TensorProto):
        return onnx.numpy_helper.to_array(item)
    return np.asarray(item) if isinstance(item, np.generic) else item


def agree(want, got, rtol):
    if isinstance(want, list):
        return isinstance(got, list) and len(want) == len(got) and all(agree(a, b, rtol) for a, b in zip(want, got))
    if not isinstance(want, np.ndarray) or not isinstance(got, np.ndarray):
        return want is got
    if want.shape != got.shape or want.dtype != got.dtype:
        return False
    if want.dtype.kind != "f":
        return np.array_equal(want, got)
    loose = want.dtype == np.float16
    return np.allclose(got, want, rtol=max(rtol, 1e-2 * loose), atol=1e-3 if loose else 1e-5, equal_nan=True)


def as_it_is(model, feeds):
    return feeds


def with_constant_inputs(model, feeds):
    for value in list(model.graph.input):
        if isinstance(feeds[value.name], np.ndarray) and value.type.HasField("tensor_type"):
            model.graph.initializer.append(onnx.numpy_helper.from_array(feeds.pop(value.name), value.name))
            model.graph.input.remove(value)
    model.ir_version = max(model.ir_version, 4)
    return feeds


def wrapped_in_transposes(model, feeds):
    """Inputs and outputs rotate their axes. Short integer inputs become constants, as parameters are in real models."""
    graph, before, after = model.graph, [], []
    for value in list(graph.input):
        array = feeds[value.name]
        if not isinstance(array, np.ndarray) or not value.type.HasField("tensor_type"):
            continue
        if array.ndim < 2:
            graph.initializer.append(onnx.numpy_helper.from_array(feeds.pop(value.name), value.name))
            graph.input.remove(value)
            continue
        perm = rotation(value, array.ndim)
        before.append(
            onnx.helper.make_node("Transpose", [f"{value.name}_outer"], [value.name], perm=np.argsort(perm).tolist())
        )
        feeds[f"{value.name}_outer"] = np.ascontiguousarray(feeds.pop(value.name).transpose(perm))
        value.name += "_outer"
    for value in graph.output:
        if (rank := len(value.type.tensor_type.shape.dim)) > 1:
            after.append(
                onnx.helper.make_node("Transpose", [value.name], [f"{value.name}_outer"], perm=rotation(value, rank))
            )
            value.name += "_outer"
    nodes = [*before, *graph.node, *after]
    del graph.node[:]
    graph.node.extend(nodes)
    model.ir_version = max(model.ir_version, 4)
    return feeds


def rotation(value, rank):
    perm = [1, 0] if rank == 2 else [0, *range(2, rank), 1]
    dims = list(value.type.tensor_type.shape.dim)
    if len(dims) == rank:
        value.type.tensor_type.shape.CopyFrom(onnx.TensorShapeProto(dim=[dims[axis] for axis in perm]))
    return perm


def runtime_outputs(model, feeds):
    try:
        return session(model).run(None, feeds)
    except Exception:  # the runtime's exceptions share no base class
        return None


def is_valid(model):
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return False
    return True


def fault(case, change):
    """None if the result is right; "skipped" if ONNX Runtime itself gets the case wrong."""
    inputs, expected = ([as_array(item) for item in items] for items in case.data_sets[0])
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    feeds = dict(zip((value.name for value in model.graph.input), inputs))
    if not agree(expected, runtime_outputs(model, feeds), case.rtol):
        return "skipped"
    feeds = change(model, feeds)
    if (want := runtime_outputs(model, feeds)) is None:
        return "skipped"
    try:
        result = onnxfit.optimize(model, verify=False)
    except onnxfit.OnnxfitError as error:
        return f"refused: {error}"
    if result.report.rolled_back:
        return str(result.report.rolled_back)
    if is_valid(model) and not is_valid(result.model):
        return "invalid"
    return None if agree(want, runtime_outputs(result.model, feeds), case.rtol) else "wrong"


@pytest.mark.xdist_group("conformance")  # generating the cases takes a while, so one worker does it
@pytest.mark.parametrize("shard", range(SHARDS))
@pytest.mark.parametrize("change", [as_it_is, with_constant_inputs, wrapped_in_transposes])
def test_operator_cases_keep_their_outputs(change, shard, request, record_property):
    chosen = cases() if request.config.getoption("--exhaustive") else random.Random(0).sample(cases(), SAMPLE)
    outcomes = {case.name: fault(case, change) for case in chosen[shard::SHARDS]}
    checked = {name: outcome for name, outcome in outcomes.items() if outcome != "skipped"}
    record_property("checked", len(checked))
    assert len(checked) > len(outcomes) // 4
    assert {name: outcome for name, outcome in checked.items() if outcome} == {}


def fault_in_other_opsets(case):
    """Goes down, and up again. A refusal has to come before anything is written, and is no fault."""
    if case.name.startswith("test_affine_grid") and case.name.endswith("_expanded"):
        return "skipped"  # it gives Range a vector, which the checker refuses once the shapes after an If are declared
    inputs, expected = ([as_array(item) for item in items] for items in case.data_sets[0])
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    feeds = dict(zip((value.name for value in model.graph.input), inputs))
    if not is_valid(model) or not agree(expected, runtime_outputs(model, feeds), case.rtol):
        return "skipped"
    for value in list(model.graph.input)[1:]:
        if isinstance(feeds[value.name], np.ndarray) and feeds[value.name].ndim < 2:
            model.graph.initializer.append(onnx.numpy_helper.from_array(feeds.pop(value.name), value.name))
            model.graph.input.remove(value)
    for step, version in enumerate((random.Random(case.name).choice((9, 10, 11, 13, 17)), 21)):
        try:
            model = onnxfit.optimize(model, opset=version, only=[], verify=False).model
        except onnxfit.UnmetError as error:
            return f"refused to go up: {error}" if step else "skipped"
        if not is_valid(model):
            return f"invalid at {version}"
        if (got := runtime_outputs(model, feeds)) is None:  # the runtime has no kernel for every type in every opset
            return "skipped"
        if not agree(expected, got, case.rtol):
            return f"wrong at {version}"
    return None


@pytest.mark.xdist_group("conformance")
def test_operator_cases_keep_their_outputs_in_other_opsets(request):
    chosen = cases() if request.config.getoption("--exhaustive") else random.Random(0).sample(cases(), SAMPLE // 2)
    outcomes = {case.name: fault_in_other_opsets(case) for case in chosen}
    assert list(outcomes.values()).count(None) > len(outcomes) // 4
    assert {name: outcome for name, outcome in outcomes.items() if outcome not in (None, "skipped")} == {}
