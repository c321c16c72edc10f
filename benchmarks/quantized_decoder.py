"""Quantizes a language model to 4 bits, and measures its size, its KL divergence and the time of a decoded token.

    python benchmarks/quantized_decoder.py OUT.onnx [--folder FOLDER] [--max-error 20%] [--only make|error|time]

The model is SmolLM2-135M, or the model.onnx and tokenizer.json in FOLDER, as optimum-onnx exports them for
text-generation-with-past. The text is that of Python's own language reference: one half to calibrate on, and the other
to measure on.
"""

from __future__ import annotations

import argparse
import os
from pathlib import Path
from pydoc_data.topics import topics

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import models
import numpy as np
import onnxruntime as ort
import speed
from decoder import step
from speed import Feeds
from tokenizers import Tokenizer

import onnxfit

TOKENS = 128
CALIBRATION, TESTS = 32, 8


def passages(vocabulary: Path, half: int, count: int) -> list[np.ndarray]:
    text = " ".join(dict.fromkeys(" ".join(" ".join(topics.values()).split()).split(". ")))
    tokenizer = Tokenizer.from_file(str(vocabulary)).compile()
    ids = np.array_split(np.array(tokenizer.encode(text).ids), 2)[half]
    return [ids[start : start + TOKENS] for start in np.linspace(0, len(ids) - TOKENS, count, dtype=int)]


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def closeness(original: ort.InferenceSession, result: ort.InferenceSession, tests: list[Feeds]) -> str:
    divergences, agreements = [], []
    for feeds in tests:
        want, got = (log_softmax(session.run(["logits"], feeds)[0]) for session in (original, result))
        divergences.append((np.exp(want) * (want - got)).sum(-1))
        agreements.append(want.argmax(-1) == got.argmax(-1))
    return f"KL divergence {np.mean(divergences):.4f}, the same next token {np.mean(agreements):.1%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path)
    parser.add_argument("--folder", type=Path)
    parser.add_argument("--max-error")
    parser.add_argument("--only", choices=["make", "error", "time"])
    asked = parser.parse_args()
    source = asked.folder / "model.onnx" if asked.folder else models.file_or_trained("smollm2")
    vocabulary = asked.folder / "tokenizer.json" if asked.folder else source.with_suffix(".tokenizer.json")
    original = speed.stock_session(source, 1)
    if asked.only in (None, "make"):
        data = [step(original, ids) for ids in passages(vocabulary, 0, CALIBRATION)]
        result = onnxfit.optimize(source, target="cpu", precision="int4", data=data, max_error=asked.max_error)
        result.save(asked.output)
        print(result.report.changes[-1].summary)
        print(f"weights: {result.report.before.weight_bytes:,} to {result.report.after.weight_bytes:,} bytes")
    if asked.only in (None, "error"):
        tests = [step(original, ids) for ids in passages(vocabulary, 1, TESTS)]
        print(closeness(original, speed.stock_session(asked.output, 1), tests))
    if asked.only in (None, "time"):
        token = step(original, np.array([100]), past=TOKENS)
        print(f"a token after {TOKENS}: x{speed.latency_ratio(source, asked.output, token, 1):.2f}")


if __name__ == "__main__":
    main()
