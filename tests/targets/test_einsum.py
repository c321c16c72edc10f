"""An Einsum that a target refuses becomes MatMuls."""

import numpy as np
import pytest
from support.models import IS_OLDEST_RUNTIME, declined, fit, ops, parse

import onnxfit

DISTINCT = dict(zip("abcdeh", (2, 3, 4, 5, 6, 7)))
EQUAL = dict.fromkeys(DISTINCT, 3)

# A mask head, and the four products of Keras's MultiHeadAttention.
FROM_EXPORTERS = ["abc,acde->abde", "abc,cde->abde", "aecd,abcd->acbe", "acbe,aecd->abcd", "abcd,cde->abe"]
OTHERS = ["a,a->", "a,b->ba", "ab,ab->a", "abc->ca", "ab,bc,cd->da", "abc,cd->d", "ba,cb", "abh,h->ba", "abcd,adc->b"]


def einsum(equation, lengths):
    """A model of one Einsum. Each operand has its own entry of `lengths`."""
    terms, arrow, result = equation.partition("->")
    shapes = [[str(own[label]) for label in term] for term, own in zip(terms.split(","), lengths)]
    inputs = ", ".join(f"float[{','.join(shape)}] x{index}" for index, shape in enumerate(shapes))
    operands = ", ".join(f"x{index}" for index in range(len(shapes)))
    rank = len(result) if arrow else sum(terms.count(label) == 1 for label in DISTINCT)
    output = f"float[{','.join('?' * rank)}]" if rank else "float"
    return parse(f'g ({inputs}) => ({output} y) {{ y = Einsum <equation = "{equation}"> ({operands}) }}')


@pytest.fixture
def without_einsum(tmp_path):
    profile = tmp_path / "plain.toml"
    profile.write_text('format_version = 1\ntakes_unlisted_ops = true\nwithout_ops = ["Einsum"]\n')
    return {"target": profile, "only": "decompose"}


@pytest.mark.parametrize("lengths", [DISTINCT, EQUAL], ids=["distinct", "equal"])
@pytest.mark.parametrize("equation", FROM_EXPORTERS + OTHERS)
def test_the_products_give_the_same(equation, lengths, without_einsum):
    if IS_OLDEST_RUNTIME and equation == "abc->ca":
        pytest.skip("this runtime cannot run the original")
    assert "Einsum" not in ops(fit(einsum(equation, [lengths] * 3), **without_einsum))


@pytest.mark.parametrize("seed", range(40))
def test_any_equation_gives_the_same_with_open_and_broadcast_lengths(seed, without_einsum):
    rng = np.random.default_rng(seed)
    terms = ["".join(rng.permutation(list("abcde"))[: rng.integers(1, 5)]) for _ in range(rng.integers(2, 4))]
    result = "".join(label for label in rng.permutation(sorted(set("".join(terms)))) if rng.random() < 0.6)
    lengths = {label: label if rng.random() < 0.4 else length for label, length in DISTINCT.items()}
    own = [{label: 1 if rng.random() < 0.1 else length for label, length in lengths.items()} for _ in terms]
    assert "Einsum" not in ops(fit(einsum(f"{','.join(terms)}->{result}", own), **without_einsum))


def test_a_diagonal_stays(without_einsum):
    result = fit(einsum("aab,bc->ac", [DISTINCT] * 2), **without_einsum)
    assert "no exact decomposition" in declined(result, "decompose")


@pytest.mark.parametrize("equation", FROM_EXPORTERS)
def test_what_exporters_write_reaches_qualcomms_npu(equation):
    model = einsum(equation, [DISTINCT] * 2)
    assert onnxfit.partition(model, target="qnn").report.refused[0].fix == "decompose"
    result = fit(model, target="qnn")
    assert (ops(result).count("MatMul"), result.report.placement.refused) == (1, [])
