"""The index map of every op that has one. To teach onnxfit an op, add it to one of these modules."""

from __future__ import annotations

import onnx_ir as ir

from onnxfit.graph import nodes
from onnxfit.ops.index_map import IndexMap
from onnxfit.ops.maps import (
    attention,
    convolutions,
    elementwise,
    movement,
    normalizations,
    outlines,
    products,
    reductions,
)
from onnxfit.ops.misfit import MisfitError

MAPS = {
    **attention.MAPS,
    **convolutions.MAPS,
    **elementwise.MAPS,
    **movement.MAPS,
    **normalizations.MAPS,
    **outlines.MAPS,
    **products.MAPS,
    **reductions.MAPS,
}


def index_map(node: ir.Node) -> IndexMap | None:
    """None for an op without one, and where a rank or a parameter that it needs is not known.

    Raises MisfitError for a node that could not run, so ask only about nodes that inference found sound.
    """
    describe = MAPS.get(nodes.op(node))
    return None if describe is None else describe(node)


def is_channels_first(node: ir.Node) -> bool:
    """Whether input 0 is [N, C, spatial axes...] by the op's definition."""
    try:
        described = index_map(node)
    except MisfitError:
        return False
    return described is not None and described.channels is not None
