"""Quantized models: finding DQ, op, Q groups, and the rewrites that repair and fuse them."""

from onnxfit.qdq.groups import Group, Refusal, Selector, Switches
from onnxfit.qdq.selectors import SelectorManager

__all__ = ["Group", "Refusal", "Selector", "SelectorManager", "Switches"]
