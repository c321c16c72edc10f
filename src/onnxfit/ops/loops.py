"""Where a Loop keeps its carried values. A slot is a position among the Loop's outputs: carried ones, then scans."""

from __future__ import annotations

import onnx_ir as ir

# Among the inputs of the Loop and of its body, after the count and the condition.
FIRST_INPUT = 2
# Among the outputs of the body, after the condition.
FIRST_OUTPUT = 1


def carried_count(loop: ir.Node) -> int:
    return len(loop.inputs) - FIRST_INPUT
