"""Measures a streamed vocoder against one offline run and against overlap-and-crop, and a voice's time to first sound.

    python benchmarks/streaming.py [--chunks 4,8,32]

It generates one vocoder and downloads a Piper voice. Prints Markdown; docs/streaming.md has the method.
"""

from __future__ import annotations

import argparse
import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import models
import numpy as np
import onnxruntime as ort
from speed import stock_session

import onnxfit

LATENT = "/Mul_7_output_0"  # what the voice's decoder reads
SAMPLE_RATE = 22050
# "The morning train was late again, so we walked along the river to the old stone bridge", as the voice's phoneme ids.
PHONEMES = """
    41 59 3 25 120 54 122 88 26 74 44 3 32 88 120 18 74 26 3 35 102 38 3 24 120 18 74 32 3 50 66 120 61 26 8 3 31 121
    27 100 3 35 21 122 3 35 120 54 122 23 32 3 50 24 120 54 44 3 41 59 3 88 120 74 34 60 3 32 59 3 41 74 3 120 27 100
    24 17 3 31 32 120 27 100 26 3 15 88 120 74 17 108 10
"""
FRAMES = 256
ROUNDS = 5
TOLERANCE = 1e-4


def median_seconds(jobs: Sequence[Callable[[], object]]) -> list[float]:
    """The jobs take turns, and the first round warms them up."""

    def seconds(job: Callable[[], object]) -> float:
        start = time.process_time()
        job()
        return time.process_time() - start

    rounds = [[seconds(job) for job in jobs] for _ in range(1 + ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds[1:])]


def offline(session: ort.InferenceSession, signal: np.ndarray) -> np.ndarray:
    return session.run(None, {session.get_inputs()[0].name: signal})[0]


def streamed(stream: onnxfit.Stream, signal: np.ndarray) -> np.ndarray:
    parts = [stream.push(signal), stream.finish()]
    return np.concatenate([array for part in parts for array in part.values()], -1)


def overlapped(session: ort.InferenceSession, signal: np.ndarray, chunk: int, overlap: int) -> np.ndarray:
    parts = []
    for start in range(0, signal.shape[-1], chunk):
        first = max(start - overlap, 0)
        frames = signal[..., first : start + chunk + overlap]
        result = offline(session, frames)
        rate = result.shape[-1] // frames.shape[-1]
        parts.append(result[..., (start - first) * rate : (start - first + chunk) * rate])
    return np.concatenate(parts, -1)


def least_overlap(session: ort.InferenceSession, signal: np.ndarray) -> int:
    """The fewest frames on each side with which the pieces agree with the whole."""
    want = offline(session, signal)
    half = signal.shape[-1] // 2
    return next(n for n in itertools.count() if np.allclose(overlapped(session, signal, half, n), want, atol=TOLERANCE))


def fitted(source: Path, destination: Path, **options: object) -> Path:
    onnxfit.optimize(source, target="cpu", verify=False, **options).save(destination)
    return destination


def compare(name: str, path: Path, signal: np.ndarray, chunks: Sequence[int], scratch: Path) -> None:
    """All three ways get `--target cpu`, so that only the streaming differs."""
    whole = stock_session(fitted(path, scratch / "whole.onnx"), 1)
    overlap = least_overlap(whole, signal[..., :64])
    for chunk in chunks:
        result = onnxfit.optimize(path, target="cpu", stream=2, chunk=chunk, verify=False)
        result.save(scratch / "live.onnx")
        stream = onnxfit.Stream(stock_session(scratch / "live.onnx", 1))
        np.testing.assert_allclose(streamed(stream, signal), offline(whole, signal), atol=TOLERANCE)
        jobs = [
            partial(offline, whole),
            partial(streamed, stream),
            partial(overlapped, whole, chunk=chunk, overlap=overlap),
        ]
        once, live, cropped = median_seconds([partial(job, signal) for job in jobs])
        facts = result.report.streaming
        figures = f"{max(facts.delays.values()):,} | {facts.state_bytes / 1024:.0f} KiB | {live / once:.2f}"
        print(f"| {name} | {chunk} | {figures} | {cropped / once:.2f} (overlap {overlap}) |", flush=True)


def first_sound(voice: ort.InferenceSession, front: ort.InferenceSession, stream: onnxfit.Stream) -> None:
    def until_first_samples() -> None:
        stream.reset()
        latent = offline_latent(front)
        next(n for n in range(latent.shape[2]) if stream.push(latent[..., n : n + 1])["output"].size)

    whole = partial(voice.run, None, sentence())
    before, after, in_front = median_seconds([whole, until_first_samples, partial(offline_latent, front)])
    print(f"\nFor {whole()[0].size / SAMPLE_RATE:.1f} s of speech, the first sound comes after:")
    print(f"- {1000 * before:.0f} ms from the voice as it is")
    print(f"- {1000 * after:.0f} ms with its decoder streamed, of which {1000 * in_front:.0f} ms precede the decoder")


def sentence() -> dict[str, np.ndarray]:
    """With no noise, so that every run gives the same speech."""
    ids = [1, 0, *(number for phoneme in PHONEMES.split() for number in (int(phoneme), 0)), 2]
    return {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": np.float32([0, 1, 0])}


def offline_latent(front: ort.InferenceSession) -> np.ndarray:
    return front.run(None, sentence())[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--chunks", default="4,8,32")
    chunks = [int(chunk) for chunk in parser.parse_args().chunks.split(",")]
    vocoder = models.generated("vocoder", (1, 80, FRAMES))
    voice = models.trained(["piper_ljspeech"])[0].path
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        front = stock_session(fitted(voice, scratch / "front.onnx", outputs=LATENT), 1)
        decoder = scratch / "decoder.onnx"
        onnxfit.optimize(voice, inputs=LATENT, only=[], verify=False).save(decoder)
        print("| Model | Chunk | Delay | State | Streamed | Overlap-and-crop |\n|---|--:|--:|--:|--:|--:|")
        compare("vocoder", vocoder.path, vocoder.feeds()["x"], chunks, scratch)
        compare("Piper's decoder", decoder, offline_latent(front), chunks, scratch)
        live = fitted(decoder, scratch / "live.onnx", stream=2, chunk=8)
        first_sound(stock_session(voice, 1), front, onnxfit.Stream(stock_session(live, 1)))


if __name__ == "__main__":
    main()
