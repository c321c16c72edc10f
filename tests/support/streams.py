"""Streams a model, and plays signals through it as the manual says, with plain ONNX Runtime."""

import json

import numpy as np
import onnx

import onnxfit
from support.models import ops, session


def streamed(model, chunk=None, stream=2, **options):
    result = onnxfit.optimize(model, stream=stream, chunk=chunk, **{"verify": False, "only": [], **options})
    onnx.checker.check_model(result.model, full_check=True)
    assert not {"If", "Loop", "Scan", "Shape"} & {*ops(result)}
    assert result.report.rolled_back == []
    return result


def record(result):
    return json.loads(next(entry.value for entry in result.model.metadata_props if entry.key == "onnxfit.stream"))


def delay(result, name="y"):
    return record(result)["outputs"][name]["delay"]


def play(result, live, signal):
    """For one input `x` and one output `y`. The frames past the end are NaN, and must not reach the result."""
    given, taken = record(result)["inputs"]["x"], record(result)["outputs"]["y"]
    total, chunk = signal.shape[given["axis"]], given["frames"]
    periods, rest = divmod(total, len(taken["length"]["offsets"]))
    end = taken["delay"] + taken["length"]["growth"] * periods + taken["length"]["offsets"][rest]
    calls = max(-(-end // taken["frames"]), -(-total // chunk))
    room = [(0, (calls * chunk - total) * (axis == given["axis"])) for axis in range(signal.ndim)]
    padded = np.pad(signal, room, constant_values=np.nan if signal.dtype.kind == "f" else 99)
    kinds = {
        v.name: onnx.helper.tensor_dtype_to_np_dtype(v.type.tensor_type.elem_type) for v in result.model.graph.input
    }
    states = {v.name: np.zeros(v.shape, kinds[v.name]) for v in live.get_inputs() if v.name.startswith("state_")}
    parts = []
    for index, frames in enumerate(np.split(padded, calls, given["axis"])):
        real = np.clip([total - index * chunk], 0, chunk)
        feeds = {"x": np.ascontiguousarray(frames), "chunk_frames": real, **states}
        part, *carried = live.run(["y", *(f"next_{name}" for name in states)], feeds)
        states = dict(zip(states, carried))
        parts.append(part)
    return np.concatenate(parts, taken["axis"]).take(range(taken["delay"], end), taken["axis"])


def assert_streams(model, result, lengths, tolerance=1e-4):
    offline, live = session(model), session(result.model)
    (given,) = offline.get_inputs()
    rng = np.random.default_rng(0)
    for length in lengths:
        shape = [n if isinstance(n, int) else length for n in given.shape]
        signal = rng.integers(0, 5, shape) if "int64" in given.type else rng.standard_normal(shape, np.float32)
        (want,) = offline.run(["y"], {"x": signal})
        got = play(result, live, signal)
        assert got.shape == want.shape
        np.testing.assert_allclose(got, want, atol=tolerance * max(1, np.abs(want).max()), equal_nan=False)
