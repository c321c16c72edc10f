import itertools
import operator
import random

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.models import parse, run, session
from support.random_graphs import other_sizes, random_model

import onnxfit
from onnxfit.graph import dims, save, values
from onnxfit.graph.dims import Axis, input_dim, quotient
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.lengths import Lengths, Sources
from onnxfit.shapes import rules

N, H, W = input_dim("x", 0), input_dim("x", 1), input_dim("x", 2)


@settings(derandomize=True, max_examples=50, database=None)
@given(st.integers(1, 64), st.integers(-9, 9), st.integers(1, 9))
def test_symbolic_arithmetic_undoes_itself(factor, offset, divisor):
    assert quotient((H + offset) * N * factor, N * factor) == H + offset
    assert quotient((H + offset) * (W + factor), W + factor) == H + offset
    assert (H * divisor + offset) // divisor == H + offset // divisor
    assert H + offset - H == offset


def test_what_may_differ_is_not_equal():
    assert quotient(H, 2) is None
    assert (H + 1) // 2 != H // 2
    assert input_dim("a", 0) != input_dim("b", 0)
    assert dims.broadcast([H, W]) not in (H, W)
    assert not dims.never_negative((H - 2) // 2)


def test_equal_lengths_get_one_spelling():
    assert ((H - 2) // 2 + 1) // 2 == H // 4
    assert dims.broadcast([H, dims.minimum(H, 512)]) == H
    assert dims.broadcast([dims.broadcast([H, W]), H]) == dims.broadcast([W, H])
    assert dims.minimum(H // 2, H) == H // 2


def formula(pick, depth):
    """A function of three lengths that works on ints and on symbols."""
    if depth == 0:
        choice, number = pick.randrange(4), pick.randint(-5, 9)
        return lambda *lengths: lengths[choice] if choice < 3 else number
    left, right, divisor = formula(pick, depth - 1), formula(pick, pick.randrange(depth)), pick.randint(2, 6)
    combine = pick.choice(
        [operator.add, operator.sub, operator.mul, dims.minimum, dims.maximum, lambda a, _: a // divisor]
    )
    return lambda *lengths: combine(left(*lengths), right(*lengths))


@pytest.mark.parametrize("seed", range(40))
def test_a_length_has_its_value_when_substituted_and_when_written_as_nodes(seed):
    pick = random.Random(seed)
    formulas = [formula(pick, 3) for _ in range(12)]
    model = onnxfit.load(
        parse("g (float[N, H, W] x) => (int64[?] y) { y = Shape(x) }", opset=pick.choice([10, 11, 13, 21]))
    )
    editor = Editor(model)
    sources = Sources(model.graph.inputs, editor.opset)
    formulas = [f for f in formulas if sources.give(f(N, H, W))]
    assert len(formulas) >= 8
    symbols = [f(N, H, W) for f in formulas]
    (shape,) = model.graph
    editor.replace_node(shape, Lengths(editor.before(shape), sources).vector(symbols))
    editor.finish()
    written = session(save.to_proto(model))
    for lengths in itertools.product((0, 1, 7), (0, 2, 9), (1, 12)):
        wanted = [f(*lengths) for f in formulas]
        given = {Axis("x", axis): length for axis, length in enumerate(lengths)}
        assert [dims.substitute(symbol, given) for symbol in symbols] == wanted
        assert all(number >= 0 for symbol, number in zip(symbols, wanted) if dims.never_negative(symbol))
        assert written.run(None, {"x": np.zeros(lengths, np.float32)})[0].tolist() == wanted


def assert_lengths_are_the_runtimes(model, all_feeds):
    """Returns how many symbolic lengths were compared."""
    inferred = {value.name: values.dims(value) for node in onnxfit.load(model).graph for value in node.outputs}
    exposed = onnx.ModelProto()
    exposed.CopyFrom(model)
    del exposed.graph.output[:]
    for name in inferred:
        exposed.graph.output.add(name=name)
    compared = 0
    for feeds in all_feeds:
        arrays = {**feeds, **dict(zip(inferred, run(exposed, feeds)))}
        actual = {Axis(name, axis): n for name, array in arrays.items() for axis, n in enumerate(array.shape)}
        for name, known in inferred.items():
            if known is not None and arrays[name].size:
                assert tuple(dims.substitute(length, actual) for length in known) == arrays[name].shape, name
                compared += sum(not isinstance(length, int) and not dims.depends_on_data(length) for length in known)
    return compared


@pytest.mark.parametrize("seed", range(30))
def test_every_known_length_is_the_runtimes(seed):
    model, feeds = random_model(10_000 + seed, dynamic_axes=[0, 2])
    assert assert_lengths_are_the_runtimes(model, [feeds, *other_sizes(model, feeds)]) > 0


@pytest.mark.parametrize("start", [0, 2, -3, -(2**63)])
@pytest.mark.parametrize("end", [4, -1, 2**63 - 1])
@pytest.mark.parametrize("step", [1, 3])
def test_the_length_of_a_slice_of_a_dynamic_axis(start, end, step):
    model = parse(
        "g (float[L] x) => (float[?] y) { y = Slice(x, $start, $end, $axis, $step) }",
        start=[start],
        end=[end],
        axis=[0],
        step=[step],
    )
    (length,) = values.dims(onnxfit.load(model).graph.outputs[0])
    for count in range(9):
        assert dims.substitute(length, {Axis("x", 0): count}) == len(range(count)[start:end:step])


@pytest.mark.parametrize(("size", "stride", "pad"), [(2, 2, 0), (3, 2, 0), (3, 2, 1), (4, 4, 0), (7, 3, 1), (3, 1, 0)])
def test_the_length_of_a_pool_whose_window_may_not_fit(size, stride, pad):
    pool = f"MaxPool <kernel_shape = [{size}], strides = [{stride}], pads = [{pad},{pad}]>"
    model = parse(f"g (float[1,1,L] x) => (float[1,1,?] y) {{ y = {pool} (x) }}")
    length = values.dims(onnxfit.load(model).graph.outputs[0])[2]
    for count in range(max(size - 2 * pad - stride, 1), 12):
        (y,) = run(model, {"x": np.ones((1, 1, count), np.float32)})
        assert dims.substitute(length, {Axis("x", 2): count}) == y.shape[2]


def test_tokens_keep_their_length_through_a_position_table_and_split_heads():
    model = parse(
        """g (float[B, S, 8] x) => (float[B, S, 8] y) {
            batch = Shape<end = 1>(x)
            tokens = Shape<start = 1, end = 2>(x)
            positions = Slice($table, $zero, tokens, $zero)
            placed = Add(x, positions)
            by_head = Concat<axis = 0>(batch, tokens, $heads)
            parted = Reshape(placed, by_head)
            joined = Concat<axis = 0>(batch, tokens, $rest)
            y = Reshape(parted, joined)
        }""",
        table=(16, 8),
        zero=[0],
        heads=[-1, 4],
        rest=[-1],
    )
    graph = onnxfit.load(model).graph
    known = {node.outputs[0].name: values.dims(node.outputs[0]) for node in graph}
    assert known["parted"] == (N, H, 2, 4)
    assert known["y"] == (N, H, 8)


def test_a_bug_in_a_shape_rule_is_not_taken_for_a_faulty_node(monkeypatch):
    monkeypatch.setitem(rules.RULES, "Relu", lambda node: [][0])
    with pytest.raises(IndexError):
        onnxfit.load(parse("g (float[2] x) => (float[2] y) { y = Relu(x) }"))


def test_a_faulty_node_has_no_shape():
    model = onnxfit.load(parse("g (float[2, 3] x) => (float[?] y) { y = Concat(x, x) }"))
    assert values.dims(model.graph.outputs[0]) is None


def test_no_proof_is_sought_for_a_claim_with_a_plain_counterexample(monkeypatch):
    window = dims.maximum(dims.minimum(H, 512) - 7, 0)
    monkeypatch.setattr(dims, "_lower_bounds", None)
    assert not dims.never_negative(window - 1)
    assert not dims.never_negative(window - H)
