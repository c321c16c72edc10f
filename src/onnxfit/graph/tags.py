"""The keys of node metadata that onnxfit writes, and that later runs respect."""

from __future__ import annotations

import onnx_ir as ir

DEVICE = "onnxfit.device"
BAND = "onnxfit.band"
REGION = "onnxfit.region"
# On a Loop that is there to save memory: BANDS runs a region band by band, and WHOLE holds the model.
LOOP = "onnxfit.loop"
BANDS = "bands"
WHOLE = "whole"
# On a node that changes nothing but hides a shape from the runtime. Passes treat it as an unknown op.
SHAPE_BARRIER = "onnxfit.veil"


def part(node: ir.Node) -> dict[str, str]:
    """Which part of a split the node belongs to. Nodes of different parts are never merged."""
    return {key: value for key, value in node.metadata_props.items() if key in (DEVICE, BAND, REGION)}


def enclosed(graph: ir.Graph) -> ir.Graph | None:
    """The body that holds the whole model, if there is one."""
    loop = next((node for node in graph if node.metadata_props.get(LOOP) == WHOLE), None)
    return None if loop is None else loop.attributes["body"].as_graph()
