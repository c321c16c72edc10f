"""Measures what `--target cpu` gains on a stock ONNX Runtime session, and where the rest of the time goes.

    python benchmarks/speed.py [FOLDER] [--threads 2] [--skip PASS,...] [--models NAME,...]

Without a folder it downloads or exports trained models, and generates others.
Quantized models are left out. Prints Markdown; docs/benchmarks.md has the method.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import models
import numpy as np
import onnx
import onnxruntime as ort
from generated import RECIPES

import onnxfit

Feeds = dict[str, np.ndarray]

PRODUCTS = ("Conv", "MatMul", "Gemm", "Attention", "LSTM", "GRU")
CONTROL_FLOW = ("If", "Loop", "Scan")
WARM_UP_RUNS = 2
FEWEST_RUNS = 7
SECONDS = 1.0
PROFILED_RUNS = 5


def stock_session(path: Path, threads: int, profile_to: Path | None = None) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    # Otherwise the idle session's threads take a core from the one that is timed.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if profile_to is not None:
        options.enable_profiling = True
        options.profile_file_prefix = str(profile_to)
    return ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def latency_ratio(original: Path, result: Path, feeds: Feeds, threads: int) -> float:
    """The median over alternating runs."""
    clock = time.process_time if threads == 1 else time.perf_counter
    sessions = [stock_session(path, threads) for path in (original, result)]

    def seconds(session: ort.InferenceSession) -> float:
        start = clock()
        session.run(None, feeds)
        return clock() - start

    ratios: list[float] = []
    deadline = time.monotonic() + SECONDS
    while len(ratios) < WARM_UP_RUNS + FEWEST_RUNS or time.monotonic() < deadline:
        before, after = map(seconds, sessions)
        ratios.append(after / before)
    return statistics.median(ratios[WARM_UP_RUNS:])


def shares_by_op(path: Path, feeds: Feeds, scratch: Path) -> Counter[str]:
    """Of the time that the runtime's profiler gives to kernels, on one thread."""
    session = stock_session(path, 1, scratch / "profile")
    for _ in range(PROFILED_RUNS):
        session.run(None, feeds)
    events = json.loads(Path(session.end_profiling()).read_text())
    by_node = defaultdict(list)
    for event in events:
        if event["name"].endswith("_kernel_time") and event["args"]["op_name"] not in CONTROL_FLOW:
            by_node[event["name"], event["args"]["op_name"]].append(event["dur"])
    spent: Counter[str] = Counter()
    for (_, op), durations in by_node.items():  # the median is proof against a run that was interrupted
        spent[op] += statistics.median(durations) * len(durations)
    return Counter({op: duration / spent.total() for op, duration in spent.items()})


def is_quantized(path: Path) -> bool:
    return any(node.op_type == "DequantizeLinear" for node in onnx.load(path, load_external_data=False).graph.node)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--skip", default=(), help="passes to leave out, to see what they give")
    parser.add_argument("--models", type=lambda text: text.split(","), default=[], help="only these")
    arguments = parser.parse_args()
    print("| Model | Latency | Outside convolutions and matrix products | Most of that |\n|---|---|---|---|")
    ratios = {}
    for model in models.in_folder(arguments.folder) if arguments.folder else models.public(arguments.models):
        if (arguments.models and model.path.stem not in arguments.models) or is_quantized(model.path):
            continue
        with tempfile.TemporaryDirectory() as scratch:
            result = Path(scratch, "result.onnx")
            onnxfit.optimize(model.path, target="cpu", skip=arguments.skip, verify=False).save(result)
            feeds = model.feeds()
            ratio = ratios[model.path.stem] = latency_ratio(model.path, result, feeds, arguments.threads)
            shares = shares_by_op(result, feeds, Path(scratch))
        rest = Counter({op: share for op, share in shares.items() if not any(name in op for name in PRODUCTS)})
        largest = ", ".join(f"{op} {share:.0%}" for op, share in rest.most_common(2))
        print(f"| {model.path.stem} | {ratio:.2f} | {rest.total():.0%} | {largest} |", flush=True)
    if not ratios:
        parser.error("no float model was found")
    groups = defaultdict(list)
    for name, ratio in ratios.items():
        groups["generated" if name in RECIPES and not arguments.folder else "trained"].append(ratio)
    for kind, members in groups.items():
        print(f"| {len(members)} {kind}, geometric mean | {statistics.geometric_mean(members):.2f} | | |")


if __name__ == "__main__":
    main()
