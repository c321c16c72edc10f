"""`onnxfit.Stream` takes pieces of any length, and gives the offline outputs."""

import itertools

import numpy as np
import pytest
from support.models import parse, run, session
from support.streams import streamed

import onnxfit

ORIGINAL = parse(
    """g(float[1,2,t] x, float[1,2,1] gain) => (float[1,2,u] y) {
        c = Conv<strides = [2], pads = [0, 1]>(x, $w) a = Mul(c, gain) y = ConvTranspose<strides = [3]>(a, $v) }""",
    w=(2, 2, 4),
    v=(2, 2, 5),
)
GAIN = np.float32([[[2], [3]]])


@pytest.fixture(scope="module")
def result():
    return streamed(ORIGINAL, 4)


def signal(length):
    return np.random.default_rng(length).standard_normal((1, 2, length), np.float32)


def played(stream, x, sizes):
    """Each piece is overwritten once it is pushed, as a sound card's buffer is."""
    parts, start, lengths = [], 0, itertools.cycle(sizes)
    while start < x.shape[2]:
        piece = x[..., start : (start := start + next(lengths))].copy()
        parts.append(stream.push(piece if parts else {"x": piece, "gain": GAIN})["y"])
        piece.fill(np.nan)
    return np.concatenate([*parts, stream.finish()["y"]], 2)


@pytest.mark.parametrize("sizes", [[1], [0, 3, 9], [100]], ids=str)
def test_pieces_of_any_length_give_the_offline_output_for_one_signal_after_another(result, sizes):
    stream = onnxfit.Stream(result)
    for length in (3, 8, 21):
        (want,) = run(ORIGINAL, {"x": signal(length), "gain": GAIN})
        np.testing.assert_allclose(played(stream, signal(length), sizes), want, atol=1e-4, strict=True)


def test_it_takes_a_path_a_model_or_a_session(result, tmp_path):
    result.save(tmp_path / "live.onnx")
    forms = (tmp_path / "live.onnx", str(tmp_path / "live.onnx"), result.model, session(result.model))
    first, *others = (played(onnxfit.Stream(form), signal(9), [5]) for form in forms)
    for other in others:
        np.testing.assert_allclose(other, first, atol=1e-5)


def test_frames_come_out_as_soon_as_their_chunk_is_complete(result):
    stream = onnxfit.Stream(result)
    assert stream.push({"x": signal(3), "gain": GAIN})["y"].shape == (1, 2, 0)
    assert stream.push(signal(1))["y"].shape == (1, 2, 3)
    assert stream.push(signal(4))["y"].shape == (1, 2, 6)
    stream.reset()
    assert stream.finish()["y"].shape == (1, 2, 0)


@pytest.mark.parametrize(
    ("piece", "message"),
    [
        (signal(4), "'gain' is not streamed"),
        ({"x": signal(4)[0], "gain": GAIN}, r"has shape \[1, 2, any\], not \[2, 4\]"),
        ({"x": np.zeros((1, 2, 4), np.int16), "gain": GAIN}, "float32, not int16"),
        ({"z": signal(4)}, "'z'"),
        ({"x": signal(2), "gain": GAIN}, "needs at least 3"),
    ],
)
def test_a_piece_that_does_not_fit_is_refused(result, piece, message):
    stream = onnxfit.Stream(result)
    with pytest.raises(onnxfit.UsageError, match=message):
        stream.push(piece)
        stream.finish()


def test_a_model_that_is_not_a_stream_is_refused(tmp_path):
    with pytest.raises(onnxfit.UsageError, match="not a streamed one"):
        onnxfit.Stream(ORIGINAL)
    with pytest.raises(onnxfit.ModelError, match="cannot load"):
        onnxfit.Stream(tmp_path / "missing.onnx")
