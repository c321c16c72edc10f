import numpy as np
import pytest
from support.models import assert_same_outputs, declined, fit, ops, parse


def transposed(size, attributes, opset=21):
    text = f"g (float[n,8,t] x) => (float[n,8,?] y) {{ y = ConvTranspose<{attributes}>(x, $w, $b) }}"
    return parse(text, opset, w=(8, 8, size), b=(8,))


@pytest.mark.parametrize("opset", [9, 21])
@pytest.mark.parametrize(
    ("size", "attributes"),
    [
        (16, "strides=[8], pads=[4,4]"),
        (12, "strides=[4], pads=[7,0]"),
        (4, "strides=[4]"),
        (10, "strides=[5], pads=[2,3]"),
    ],
)
def test_a_transposed_conv_becomes_a_conv_of_its_phases(size, attributes, opset):
    model = transposed(size, attributes, opset)
    result = fit(model, target="cpu")
    assert "ConvTranspose" not in ops(result)
    assert_same_outputs(model, result.model, lengths={"n": 1, "t": 1})
    assert_same_outputs(model, result.model, lengths={"n": 0})


@pytest.mark.parametrize(("size", "attributes"), [(9, ""), (8, ", dilations=[2]"), (8, ", output_padding=[1]")])
def test_other_transposed_convs_stay(size, attributes):
    assert "stride" in declined(fit(transposed(size, f"strides=[4]{attributes}"), target="cpu"), "fast-upsampling")


def resized(coordinates, operands, size="9,13"):
    return fit(
        f"""g (float[2,5,{size}] x) => (float[2,5,?,?] y) {{
            t = Tanh(x)
            y = Resize<mode="linear", coordinate_transformation_mode="{coordinates}">(t, , {operands}) }}""",
        weights={"factors": np.float32([1, 1, 4.3, 5.5]), "size": np.array([2, 5, 65, 50])},
        target="cpu",
    )


@pytest.mark.parametrize("coordinates", ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"])
@pytest.mark.parametrize("operands", ["$factors", ", $size"])
@pytest.mark.parametrize("size", ["9,13", "12,12"])
def test_a_resize_by_an_odd_factor_becomes_two_products(coordinates, operands, size):
    assert ops(resized(coordinates, operands, size)) == ["Tanh", "MatMul", "MatMul"]


@pytest.mark.parametrize("size", ["h,w", "120,20"])
def test_a_resize_of_a_dynamic_or_large_image_stays(size):
    assert ops(resized("half_pixel", "$factors", size)) == ["Tanh", "Resize"]
