"""Measures what `--target cpu` and `--last-token` give a language model with a cache.

    python benchmarks/decoder.py [MODEL.onnx]

The model is SmolLM2-135M, or one that optimum-onnx exported for text-generation-with-past. Prints Markdown;
docs/benchmarks.md has the method. Needs Linux.
"""

from __future__ import annotations

import argparse
import os
import tempfile
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import models
import numpy as np
import onnxruntime as ort
import speed
from speed import Feeds

import onnxfit
from onnxfit.runtime import process

SHORT, LONG = 128, 1024
MIB = 1 << 20
VARIANTS = {
    "`--target cpu`": {},
    "and `--last-token`": {"last_token": True},
    "and `--memory-budget min`": {"last_token": True, "memory_budget": "min"},
}


def step(session: ort.InferenceSession, ids: np.ndarray, past: int = 0) -> Feeds:
    """The inputs for these tokens, after a cache of zeros."""
    feeds = {"input_ids": ids, "attention_mask": np.ones(past + len(ids)), "position_ids": past + np.arange(len(ids))}
    return {
        x.name: feeds[x.name][None].astype(np.int64)
        if x.name in feeds
        else np.zeros((1, x.shape[1], past, x.shape[3]), np.float32)
        for x in session.get_inputs()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="smollm2", type=models.file_or_trained)
    source = parser.parse_args().model
    session = speed.stock_session(source, 1)
    ids = np.random.default_rng(0).integers(100, 1000, LONG)
    prompt = step(session, ids)
    calls = [step(session, ids[:1], SHORT), step(session, ids[:1], LONG - 1), prompt]
    print(f"| Flags | File | A token after {SHORT} | After {LONG - 1:,} | A prompt of {LONG:,} | Its memory |")
    print("|---|--:|--:|--:|--:|--:|")
    print(f"| as exported | 1 | 1 | 1 | 1 | {process.measure(source, prompt) / MIB:.0f} MiB |")
    for name, options in VARIANTS.items():
        with tempfile.TemporaryDirectory() as scratch:
            result = Path(scratch, "result.onnx")
            onnxfit.optimize(source, target="cpu", data=prompt, verify=False, **options).save(result)
            size = sum(path.stat().st_size for path in Path(scratch).iterdir()) / source.stat().st_size
            times = " | ".join(f"{speed.latency_ratio(source, result, feeds, 1):.2f}" for feeds in calls)
            print(f"| {name} | {size:.2f} | {times} | {process.measure(result, prompt) / MIB:.0f} MiB |", flush=True)


if __name__ == "__main__":
    main()
