"""Public: patterns of nodes, and the minimum cut for a kind of transform of your own."""

from onnxfit.layout.cut import CutOptimizer
from onnxfit.layout.forms import Form
from onnxfit.layout.transforms import Transform
from onnxfit.rewrite.matching import Constant, Match, OneOf, Op, Pattern, Product, Scalar, Where

__all__ = [
    "Constant",
    "CutOptimizer",
    "Form",
    "Match",
    "OneOf",
    "Op",
    "Pattern",
    "Product",
    "Scalar",
    "Transform",
    "Where",
]
