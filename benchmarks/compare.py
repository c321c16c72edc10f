"""Compares onnxfit with onnxsim, onnxslim, onnxscript and ONNX Runtime's offline optimizer.

    python benchmarks/compare.py [FOLDER] [--tools onnxfit,onnxslim] [--json FILE]

Without a folder it downloads or exports trained models, and generates others.
Prints Markdown; docs/benchmarks.md has the method.
Needs Linux and the bench extra.
"""

from __future__ import annotations

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import models
import numpy as np
import onnx
from peers import PEERS

from onnxfit.runtime import process
from onnxfit.runtime.session import Feeds, RunError, Session, quiet_options

Row = dict[str, float]
MEASURES = ("nodes", "transposed", "latency", "memory")
LOSS = 1.1


def tool_seconds(tool: str, source: Path, result: Path) -> float:
    """CPU time of the whole process."""
    command = ["-m", "onnxfit", "optimize", source, result, "--no-verify"]
    if tool != "onnxfit":
        command = [Path(__file__).with_name("peers.py"), tool, source, result]
    child = subprocess.Popen([sys.executable, *command], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    usage = os.wait4(child.pid, 0)[2]
    return usage.ru_utime + usage.ru_stime


def nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from nodes(attribute.g)


def counts(path: Path, feeds: Feeds) -> Row:
    """Transposed bytes come from the runtime's profile of one run of the graph as written."""
    import onnxruntime

    model, perms = onnx.load(path), {}
    members = [node for node in nodes(model.graph) if node.op_type != "Constant"]
    for index, node in enumerate(members):
        node.name = str(index)
        if node.op_type == "Transpose":
            perms[f"{index}_kernel_time"] = list(node.attribute[0].ints) if node.attribute else None
    with tempfile.TemporaryDirectory() as scratch:
        options = quiet_options()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_profiling, options.profile_file_prefix = True, f"{scratch}/profile"
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        session.run(None, feeds)
        events = [event for event in json.loads(Path(session.end_profiling()).read_text()) if event["name"] in perms]
    moved = 0
    for event in events:
        (shape,) = event["args"]["input_type_shape"][0].values()
        order = [axis for axis in perms[event["name"]] or reversed(range(len(shape))) if shape[axis] != 1]
        moved += int(event["args"]["output_size"]) * (order != sorted(order))
    return {"nodes": len(members), "transposed": moved}


def latency_ratio(original: Session, result: Session, feeds: Feeds) -> float:
    def seconds(session: Session) -> float:
        start = time.process_time()
        session.run(feeds)
        return time.process_time() - start

    ratios, deadline = [], time.monotonic() + 0.5
    while len(ratios) < 7 or time.monotonic() < deadline:
        ratios.append(seconds(result) / seconds(original))
    return statistics.median(ratios[2:])


def is_correct(expected: dict[str, np.ndarray], result: Path, feeds: Feeds, tolerance: float) -> bool:
    try:
        onnx.checker.check_model(result)
        Session(result, stock=True)
        got = Session(result).run(feeds)
    except (RunError, onnx.checker.ValidationError, OSError):
        return False
    return all(
        name in got
        and got[name].shape == want.shape
        and np.linalg.norm(got[name].astype(float) - want) <= tolerance * np.linalg.norm(want.astype(float))
        for name, want in expected.items()
    )


def measure(model: models.Model, tools: list[str], scratch: Path) -> dict[str, Row]:
    feeds = model.feeds()
    source = model.pinned(feeds, scratch / "original.onnx")
    try:
        Session(source, stock=True)
    except RunError:  # a branch for other shapes can stop a pinned model from loading
        source = model.path
    quantized = any(node.op_type == "DequantizeLinear" for node in nodes(onnx.load(source).graph))
    expected, stock = Session(source).run(feeds), Session(source, stock=True, threads=1)
    rows = {"original": {**counts(source, feeds), "latency": 1.0, "memory": process.measure(source, feeds)}}
    for tool in tools:
        result = scratch / f"{tool}.onnx"
        rows[tool] = {"seconds": tool_seconds(tool, source, result)}
        if result.exists() and is_correct(expected, result, feeds, 0.05 if quantized else 1e-3):
            latency = latency_ratio(stock, Session(result, stock=True, threads=1), feeds)
            rows[tool] |= {**counts(result, feeds), "latency": latency, "memory": process.measure(result, feeds)}
    return rows


def table(results: dict[str, dict[str, Row]], tools: list[str]) -> Iterator[str]:
    """Where a tool fails, its user keeps the original, so that is what is counted."""
    yield "| Tool | Correct | Nodes | Transposed bytes | Latency | Memory | Tool time |\n|---|--:|--:|--:|--:|--:|--:|"
    for tool in tools:
        pairs = [
            (rows[tool] if "nodes" in rows[tool] else rows["original"], rows["original"]) for rows in results.values()
        ]
        means = {
            key: statistics.geometric_mean(max(new[key], 1e-9) / max(old[key], 1e-9) for new, old in pairs)
            for key in ("nodes", "latency", "memory")
        }
        moved = sum(new["transposed"] for new, _ in pairs) / max(1, sum(old["transposed"] for _, old in pairs))
        correct = sum("nodes" in rows[tool] for rows in results.values())
        seconds = sum(rows[tool]["seconds"] for rows in results.values())
        yield (
            f"| {tool} | {correct} of {len(results)} | {means['nodes']:.2f}x | {moved:.0%} "
            f"| {means['latency']:.2f}x | {means['memory']:.2f}x | {seconds:.0f} s |"
        )
    yield "\n| onnxfit loses on | Measure | onnxfit | Best peer |\n|---|---|--:|--:|"
    for name, rows in results.items():
        for key in MEASURES:
            rivals = {tool: rows[tool][key] for tool in tools if tool in PEERS and "nodes" in rows[tool]}
            best, ours = min(rivals, key=rivals.__getitem__, default=None), rows.get("onnxfit", {}).get(key, math.inf)
            if best and ours > LOSS * rivals[best]:
                shown = [
                    f"{x / 2**20:.1f} MiB" if key in ("transposed", "memory") else f"{x:.3g}"
                    for x in (ours, rivals[best])
                ]
                yield f"| {name} | {key} | {shown[0]} | {shown[1]} ({best}) |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--tools", default=",".join(["onnxfit", *PEERS]))
    parser.add_argument("--json", type=Path, help="also write every figure here")
    arguments = parser.parse_args()
    tools, results = arguments.tools.split(","), {}
    for model in models.in_folder(arguments.folder) if arguments.folder else models.public():
        print(model.path.stem, file=sys.stderr)
        with tempfile.TemporaryDirectory() as scratch:
            try:
                results[model.path.stem] = measure(model, tools, Path(scratch))
            except RunError as error:
                print(f"  left out, since the original does not run: {error}", file=sys.stderr)
        if arguments.json:
            arguments.json.write_text(json.dumps(results, indent=1))
    print("\n".join(table(results, tools)))


if __name__ == "__main__":
    main()
