import pytest

from onnxfit.render import text


@pytest.mark.parametrize(
    ("seconds", "shown"), [(0.0123, "12.3 ms"), (0.9994, "999 ms"), (0.9996, "1.00 s"), (2, "2.00 s")]
)
def test_a_duration_has_no_exponent(seconds, shown):
    assert text.duration(seconds) == shown
