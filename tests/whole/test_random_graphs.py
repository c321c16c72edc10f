"""Random graphs through the whole pipeline, unverified, for every target."""

import onnx
import pytest
from support.random_graphs import assert_close, random_model

import onnxfit
from onnxfit.targets.loading import BUILT_IN


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(2400 if metafunc.config.getoption("--exhaustive") else 160))


@pytest.mark.filterwarnings("error")
def test_random_graph_keeps_its_outputs(seed):
    model, feeds = random_model(seed, quantize=seed % 3 == 0)
    for target in dict.fromkeys(("generic", BUILT_IN[seed % len(BUILT_IN)])):
        result = onnxfit.optimize(model, target=target, verify=False)
        assert result.report.rolled_back == []
        onnx.checker.check_model(result.model, full_check=True)
        assert_close(model, result.model, feeds)
        assert onnxfit.optimize(result.model, target=target, verify=False).model == result.model
