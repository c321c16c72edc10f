import pytest

from onnxfit import UsageError
from onnxfit.options.parsing import open_shapes
from onnxfit.quantities import parse_bytes, parse_numbers


@pytest.mark.parametrize(
    "text",
    ["1,3,224,224", "1x3x224x224", "1X3X224X224", " [1, 3, 224, 224] ", "(1,3,224,224,)", "1 3 224 224"],
)
def test_shapes_as_people_type_them(text):
    assert open_shapes(text) == {"": (1, 3, 224, 224)}


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("64MiB", 64 << 20),
        ("64 mib", 64 << 20),
        ("64M", 64 << 20),
        ("64MB", 64_000_000),
        ("1.5GiB", 3 << 29),
        ("4096", 4096),
        ("12 B", 12),
    ],
)
def test_sizes(text, size):
    assert parse_bytes(text) == size


@pytest.mark.parametrize(
    ("parse", "text"),
    [
        (open_shapes, "1,-3"),
        (open_shapes, "1,,3"),
        (parse_bytes, "lots"),
        (parse_bytes, "0"),
        (parse_bytes, "1,5GB"),
        (parse_numbers, "1,nan"),
    ],
)
def test_what_cannot_be_read_is_named(parse, text):
    with pytest.raises(UsageError, match=text):
        parse(text)
