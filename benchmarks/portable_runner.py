"""Runs models on one runtime, and prints how wrong each is and how long it takes beside the first.

    python portable_runner.py RUNTIME INPUTS.npz OUTPUTS.npz MODEL...

portable.py starts this in a process of its own, since a runtime may crash. It needs only NumPy and the runtime,
and writes into the current folder.
"""

import json
import shutil
import statistics
import subprocess
import sys
import sysconfig
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

Arrays = dict[str, np.ndarray]
Run = Callable[[], Sequence[np.ndarray]]

FEWEST_ROUNDS = 5
SECONDS = 1.5


def on_onnxruntime(path: str, inputs: Arrays, outputs: list[str]) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda: session.run(outputs, inputs)


def on_openvino(path: str, inputs: Arrays, outputs: list[str]) -> Run:
    sys.modules["openvino.tools.ovc"] = None  # importing it sends a usage event
    import openvino

    settings = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32", "ENABLE_CPU_PINNING": False}
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda: list(request.infer(list(inputs.values())).values())


def on_opencv(path: str, inputs: Arrays, outputs: list[str]) -> Run:
    import cv2

    cv2.setNumThreads(1)
    net = cv2.dnn.readNetFromONNX(path)

    def run() -> Sequence[np.ndarray]:
        for name, value in inputs.items():
            net.setInput(value, name)
        return net.forward(outputs)

    return run


def on_tract(path: str, inputs: Arrays, outputs: list[str]) -> Run:
    import tract

    model = tract.onnx().load(path).into_model().into_runnable()
    return lambda: [value.to_numpy() for value in model.run(list(inputs.values()))]


def on_ncnn(path: str, inputs: Arrays, outputs: list[str]) -> Run:
    import ncnn

    stem = f"ncnn_{Path(path).stem}".replace(".", "_").replace("-", "_")
    shutil.copy(path, f"{stem}.onnx")
    converter = Path(sysconfig.get_path("purelib"), "pnnx", "pnnx")
    subprocess.run([converter, f"{stem}.onnx", "fp16=0"], capture_output=True, check=True)
    net = ncnn.Net()
    net.opt.num_threads = 1
    for switch in ("vulkan_compute", "bf16_storage", "fp16_storage", "fp16_packed", "fp16_arithmetic"):
        setattr(net.opt, f"use_{switch}", False)
    if net.load_param(f"{stem}.ncnn.param") or net.load_model(f"{stem}.ncnn.bin"):
        raise RuntimeError("ncnn does not load the converted model")
    samples = [np.ascontiguousarray(value[0]) for value in inputs.values()]  # ncnn has no batch axis

    def run() -> Sequence[np.ndarray]:
        with net.create_extractor() as extractor:
            for index, sample in enumerate(samples):
                extractor.input(f"in{index}", ncnn.Mat(sample).clone())
            return [np.array(extractor.extract(f"out{index}")[1]) for index in range(len(outputs))]

    return run


LOADERS = {
    "onnxruntime": on_onnxruntime,
    "openvino": on_openvino,
    "opencv": on_opencv,
    "ncnn": on_ncnn,
    "tract": on_tract,
}


def error(got: np.ndarray, wanted: np.ndarray) -> float:
    """The largest difference, as a share of the largest wanted value. A wrong size or a NaN counts as 1."""
    if np.size(got) != wanted.size:
        return 1.0
    difference = np.abs(np.asarray(got, float).reshape(wanted.shape) - wanted).max()
    largest = max(np.abs(wanted.astype(float)).max(), np.finfo(float).tiny)
    return float(np.nan_to_num(difference / largest, nan=1.0))


def seconds(run: Run) -> float:
    start = time.process_time()
    run()
    return time.process_time() - start


def latency_ratios(runs: Sequence[Run]) -> list[float]:
    """The runs take turns, so that a busy moment slows them all."""
    rounds = []
    deadline = time.monotonic() + SECONDS
    while len(rounds) < FEWEST_ROUNDS or time.monotonic() < deadline:
        rounds.append([seconds(run) for run in runs])
    return [statistics.median(times[index] / times[0] for times in rounds) for index in range(len(runs))]


def main(runtime: str, inputs_file: str, outputs_file: str, *paths: str) -> None:
    inputs = dict(np.load(inputs_file))
    wanted = dict(np.load(outputs_file))
    runs = [LOADERS[runtime](path, inputs, list(wanted)) for path in paths]
    errors = [max(map(error, run(), wanted.values())) for run in runs]
    ratios = latency_ratios(runs) if len(runs) > 1 else [1.0]
    print("\n" + json.dumps({"errors": errors, "latency": ratios}))


if __name__ == "__main__":
    main(*sys.argv[1:])
