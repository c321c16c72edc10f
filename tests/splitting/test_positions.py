"""Attention with relative positions, as T5 and DeBERTa have it, is split with nothing quadratic whole."""

import numpy as np
import onnx
import pytest
from support.models import assert_same_outputs, ops, parse

import onnxfit
from onnxfit.graph import save, values
from onnxfit.rewrite.editor import Editor
from onnxfit.splitting.enablers import ENABLERS

CONSTANTS = {
    "zero": np.int64(0),
    "one": np.int64(1),
    "two": np.int64(2),
    "near": np.int64(3),
    "far": np.int64(7),
    "front": [0],
    "last": [1],
    "embedding": (8, 2),
}
RAMPS = """sq = Shape (q)  n = Squeeze (sq)  sk = Shape (k)  m = Squeeze (sk)
    i = Range ($zero, n, $one)  j = Range ($zero, m, $one)"""
PAIRS = "rows = Unsqueeze (i, $last)  columns = Unsqueeze (j, $front)"
# Exact near the diagonal and logarithmic further out, and different on its two sides.
BUCKETS = """size = Abs (d)  is_near = Less (size, $near)  positive = Max (size, $one)  real = Cast <to = 1> (positive)
    log = Log (real)  whole = Cast <to = 7> (log)  wide = Add (whole, $near)  coarse = Where (is_near, size, wide)
    ahead = Greater (d, $zero)  side = Cast <to = 7> (ahead)  sided = Add (coarse, side)  bucket = Min (sided, $far)"""
SIZES = [{"N": n, "M": m} for n, m in ((5, 5), (3, 40), (40, 3), (1, 1), (1, 6), (0, 4), (4, 0), (0, 0))]


def positions(body, result="int64[a,b] y", **weights):
    return parse(f"g (float[N] q, float[M] k) => ({result}) {{ {RAMPS}  {body} }}", **CONSTANTS, **weights)


def applied(model):
    """None if the rewrite declines."""
    loaded = onnxfit.load(model)
    editor = Editor(loaded)
    node = next(node for node in loaded.graph if node.op_type == "Sub")
    if not ENABLERS["Sub"](editor.before(node), node, None, None):
        return None
    editor.finish()
    result = save.to_proto(loaded)
    onnx.checker.check_model(result, full_check=True)
    return result


LONG = {
    "row less column": (f"{PAIRS}  d = Sub (rows, columns)  {BUCKETS}  y = Identity (bucket)", "int64[a,b] y"),
    "column less row": (f"{PAIRS}  d = Sub (columns, rows)  {BUCKETS}  y = Identity (bucket)", "int64[a,b] y"),
    "after a cache": (
        f"""late = Add (m, i)  rows = Unsqueeze (late, $last)  d = Sub (j, rows)  {BUCKETS}  y = Identity (bucket)""",
        "int64[a,b] y",
    ),
    "turned": (
        f"""{PAIRS}  d = Sub (rows, columns)  {BUCKETS}
        tall = Unsqueeze (bucket, $last)  y = Transpose <perm = [2,0,1]> (tall)""",
        "int64[a,b,1] y",
    ),
    "embedded": (f"{PAIRS}  d = Sub (rows, columns)  {BUCKETS}  y = Gather ($embedding, bucket)", "float[a,b,2] y"),
    "with a fill": (
        f"""{PAIRS}  d = Sub (rows, columns)  {BUCKETS}  square = Concat <axis = 0> (sq, sk)
        fives = ConstantOfShape <value = int64[1] {{5}}> (square)  twos = Expand ($two, square)
        y = Min (bucket, fives)  z = Max (y, twos)""",
        "int64[a,b] y, int64[a,b] z",
    ),
}


@pytest.mark.parametrize(("body", "outputs"), LONG.values(), ids=LONG)
def test_a_long_function_of_the_distance_is_worked_out_once_for_each(body, outputs):
    model = positions(body, outputs)
    result = applied(model)
    logs = [node for node in onnxfit.load(result).graph if node.op_type == "Log"]
    assert {values.rank(node.outputs[0]) for node in logs} == {1}
    for lengths in SIZES:
        assert_same_outputs(model, result, lengths=lengths)


def test_stored_positions_are_ramps_too():
    body = f"d = Sub ($stored_rows, $stored_columns)  {BUCKETS}  y = Identity (bucket)"
    model = positions(body, stored_rows=np.arange(4, 9).reshape(5, 1), stored_columns=np.arange(-2, 20))
    result = applied(model)
    assert "Gather" in ops(result)
    assert_same_outputs(model, result)


def test_short_functions_get_numbers_of_their_own_and_no_table():
    body = f"{PAIRS}  d = Sub (rows, columns)  y = Clip (d, , $far)  turned = Transpose (d)  z = Neg (turned)"
    model = positions(body, "int64[a,b] y, int64[b,a] z")
    result = applied(model)
    assert (ops(result).count("Range"), "Transpose" in ops(result)) == (4, False)
    for lengths in SIZES:
        assert_same_outputs(model, result, lengths=lengths)


def test_no_distance_is_looked_up_when_there_are_no_pairs():
    steps = " ".join(f"d{index + 1} = Add (d{index}, $zero)" for index in range(8))
    model = positions(f"{PAIRS}  d0 = Sub (rows, columns)  {steps}  y = Gather ($embedding, d8)", "float[a,b,2] y")
    assert_same_outputs(model, applied(model), lengths={"N": 50, "M": 0})  # 49 is past the embedding's end


DECLINED = {
    "a short mask": f"{PAIRS}  d = Sub (rows, columns)  y = Abs (d)",
    "a step of two": f"r = Range ($zero, n, $two)  rows = Unsqueeze (r, $last)  d = Sub (rows, j)  {BUCKETS}  y = Neg (bucket)",
    "stored gaps": f"d = Sub ($gaps, j)  {BUCKETS}  y = Neg (bucket)",
    "from the data": f"r = Cast <to = 7> (q)  rows = Unsqueeze (r, $last)  d = Sub (rows, j)  {BUCKETS}  y = Neg (bucket)",
    "one axis": f"rows = Unsqueeze (i, $last)  d = Sub (rows, rows)  {BUCKETS}  y = Neg (bucket)",
    "more than the distance": f"{PAIRS}  e = Sub (rows, columns)  d = Add (e, rows)  {BUCKETS}  y = Neg (bucket)",
}


@pytest.mark.parametrize("body", DECLINED.values(), ids=DECLINED)
def test_other_differences_stay(body):
    assert applied(positions(body, gaps=np.int64([[0], [1], [3]]))) is None


def test_a_function_and_its_transpose_are_not_one_function():
    body = f"""rows = Unsqueeze (i, $last)  d = Sub (rows, i)  {BUCKETS}
        turned = Transpose (bucket)  twice = Mul (turned, $two)  y = Add (bucket, twice)"""
    model = positions(body)
    assert_same_outputs(model, applied(model), lengths={"N": 9})


def disentangled(depth):
    """Scores of content by content, content by position and position by content, with the heads in the batch."""
    layers = (
        f"""q{i} = MatMul (h{i}, $wq)  k{i} = MatMul (h{i}, $wk)  kt{i} = Transpose <perm = [0,2,1]> (k{i})
        plain{i} = MatMul (q{i}, kt{i})
        qp{i} = MatMul (q{i}, $of_keys)  forth{i} = GatherElements <axis = 2> (qp{i}, by_query)
        kp{i} = MatMul (k{i}, $of_queries)  gathered{i} = GatherElements <axis = 2> (kp{i}, by_key)
        back{i} = Transpose <perm = [0,2,1]> (gathered{i})  sum{i} = Sum (plain{i}, forth{i}, back{i})
        apart{i} = Reshape <allowzero = 1> (sum{i}, by_head)  masked{i} = Add (apart{i}, mask)  p{i} = Softmax (masked{i})
        joined{i} = Reshape <allowzero = 1> (p{i}, in_batch)  a{i} = MatMul (joined{i}, h{i})
        h{i + 1} = Reshape <allowzero = 1> (a{i}, shape)"""
        for i in range(depth)
    )
    text = f"""g (float[6,S,8] h0, float[1,1,1,T] mask) => (float[6,S,8] h{depth}) {{
        shape = Shape (h0)  s = Shape <start = 1, end = 2> (h0)  n = Squeeze (s)  i = Range ($zero, n, $one)
        rows = Unsqueeze (i, $last)  d = Sub (rows, i)  {BUCKETS}  opposite = Sub ($far, bucket)
        square = Concat <axis = 0> ($heads, s, s)  by_query = Expand (bucket, square)  by_key = Expand (opposite, square)
        by_head = Concat <axis = 0> ($last, square)  in_batch = Concat <axis = 0> ($any, s, s)
        {" ".join(layers)} }}"""
    drawn = np.random.default_rng(0).random((4, 8, 8), np.float32) / 4
    weights = dict(zip(["wq", "wk", "of_keys", "of_queries"], drawn))
    return parse(text, **CONSTANTS, **weights, heads=[6], any=[-1])


def test_scores_that_are_gathered_by_position_are_never_whole():
    model = disentangled(2)
    largest = {"h0": (6, 2048, 8), "mask": (1, 1, 1, 2048)}
    result = onnxfit.optimize(model, memory_budget="min", max_shape=largest, max_extra_work="100%", verify=False)
    assert result.report.rolled_back == []
    assert result.report.memory_after.live_peak < 2048 * 2048 * 4
    assert ops(result).count("MatMul") == ops(model).count("MatMul")  # the scores are not computed twice
    for tokens, masked in ((0, 0), (1, 1), (2, 2), (333, 333), (333, 1)):
        assert_same_outputs(model, result.model, lengths={"S": tokens, "T": masked})


def test_a_reshape_of_a_broadcast_length_runs_whole_where_the_two_differ():
    text = """g (float[S,1] x, float[T,1] mask) => (float[a,b,1] y) {
        s = Shape <end = 1> (x)  both = Add (x, mask)  wide = MatMul (both, $up)  r = Relu (wide)
        shape = Concat <axis = 0> ($any, s, $width)  folded = Reshape <allowzero = 1> (r, shape)  y = MatMul (folded, $down) }"""
    model = parse(text, up=(1, 512), down=(512, 1), any=[-1], width=[512])
    largest = {"x": (4096, 1), "mask": (4096, 1)}
    result = onnxfit.optimize(model, memory_budget="min", max_shape=largest, max_extra_work="100%", verify=False)
    assert result.report.memory_after.live_peak < 4096 * 512
    for rows, masked in ((1000, 1000), (1000, 1), (1, 1000), (1, 1)):
        assert_same_outputs(model, result.model, lengths={"S": rows, "T": masked})
