"""Checks a result on inputs with a length of 0."""

from support.models import draw, session


def assert_takes_the_same_empty_inputs(original, result):
    """With each dynamic length 0 in turn, where the original runs on that. Returns how many it ran on."""
    names = {dim.dim_param for value in original.graph.input for dim in value.type.tensor_type.shape.dim} - {""}
    taken = 0
    for stock in (False, True) if names else ():
        before, after = session(original, stock), session(result, stock)
        for name in sorted(names):
            feeds = draw(original, lengths=dict.fromkeys(names, 12) | {name: 0})
            try:
                wanted = before.run(None, feeds)
            except Exception:  # onnxruntime's exceptions share no base class
                continue
            assert [got.shape for got in after.run(None, feeds)] == [want.shape for want in wanted]
            taken += 1
    return taken
