import pytest

import onnxfit
from onnxfit.targets.loading import BUILT_IN, load_target

# Profiles that users have stored must keep loading: never edit this text, only add later versions beside it.
VERSION_1 = """format_version = 1
extends = "nnapi"
name = "my-npu"
layout = "nhwc"
without_ops = ["Softmax"]

[partitioning]
min_nodes = 2

[ops.Conv]
types = ["float32"]
attributes = { dilations = [1] }

[[optimizers]]
name = "fold-dq"
options = { types = ["int32"] }
"""


def written(tmp_path, text):
    path = tmp_path / "mine.toml"
    path.write_text(text, encoding="utf-8", newline="")
    return path


@pytest.mark.parametrize("name", BUILT_IN)
def test_built_in_profiles_ask_only_for_passes_that_exist_and_are_not_lossy(name):
    """Without clamp-masks, a device that computes in float16 would give NaN."""
    target = load_target(f" {name.upper()} ")
    assert target.name == name
    assert all(
        onnxfit.Registry().get(request.name, request.options).exactness != "lossy"
        for request in target.optimizers
        if request.name != "clamp-masks"
    )


def test_a_profile_extends_a_built_in_one(tmp_path):
    target = load_target(written(tmp_path, VERSION_1))
    conv = target.ops["Conv"]
    assert (conv.static_shapes, conv.constant_inputs, conv.types, conv.attributes) == (
        True,
        (1, 2),
        ("float32",),
        {"dilations": (1,)},
    )
    assert (target.lists("Relu"), target.lists("Softmax"), target.optimizers[-1].name) == (
        True,
        False,
        "fold-dq",
    )


def test_a_profile_as_people_save_it(tmp_path):
    typed = (
        VERSION_1.replace("ops.Conv", "ops.conv")
        .replace('["float32"]', '"FP32"')
        .replace('"nhwc"', '"NHWC"')
        .replace("min_nodes", "Min-Nodes")
    )
    assert load_target(written(tmp_path, "\ufeff" + typed.replace("\n", "\r\n"))) == load_target(
        written(tmp_path, VERSION_1)
    )


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ('types = ["float32"]', 'typs = ["float32"]', "ops.Conv: unknown key 'typs'; did you mean 'types'"),
        ("ops.Conv", "ops.Convv", "did you mean 'Conv'"),
        ("float32", "flaot32", "ops.Conv.types: .* did you mean 'float32'"),
        ("dilations", "dilation", "did you mean 'dilations'"),
        ("min_nodes = 2", 'min_nodes = "two"', "partitioning.min_nodes: expected a whole number"),
        ('"nnapi"', '"nnap"', "did you mean 'nnapi'"),
        ('"nnapi"', '"mine.toml"', "cycle"),
        ("format_version = 1", "format_version = 9", "format_version is 9"),
        ("[partitioning]", "[partitioning", "line 7"),
    ],
)
def test_a_mistake_is_reported_with_its_key(tmp_path, right, wrong, message):
    with pytest.raises(onnxfit.UsageError, match=message):
        load_target(written(tmp_path, VERSION_1.replace(right, wrong)))
