import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.models import session
from support.random_graphs import random_model

import onnxfit
from onnxfit.graph import values
from onnxfit.graph.dims import input_dim, quotient

N, H = input_dim("x", 0), input_dim("x", 2)


@settings(derandomize=True, max_examples=50, database=None)
@given(st.integers(1, 64), st.integers(-9, 9), st.integers(1, 9))
def test_symbolic_arithmetic_undoes_itself(factor, offset, divisor):
    assert quotient((H + offset) * N * factor, N * factor) == H + offset
    assert (H * divisor + offset) // divisor == H + offset // divisor
    assert H + offset - H == offset


def test_what_may_differ_is_not_equal():
    assert quotient(H, 2) is None
    assert (H + 1) // 2 != H // 2
    assert input_dim("a", 0) != input_dim("b", 0)


@pytest.mark.parametrize("seed", range(30))
def test_every_known_length_is_the_runtimes(seed):
    model, feeds = random_model(10_000 + seed)
    inferred = {value.name: values.dims(value) for node in onnxfit.load(model).graph for value in node.outputs}
    del model.graph.output[:]
    for name in inferred:
        model.graph.output.add(name=name)
    for known, array in zip(inferred.values(), session(model).run(None, feeds)):
        assert known is None or [
            d if isinstance(d, int) else n for d, n in zip(known, array.shape, strict=True)
        ] == list(array.shape)
