"""Exact rewrites that do not pay by themselves, but let a region hold an op that it otherwise could not."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

import onnx_ir as ir

from onnxfit.analysis.cost_model import CostModel
from onnxfit.rewrite.editor import Editor
from onnxfit.splitting.enablers import distances, resizes, statistics, triangles
from onnxfit.splitting.rows import RowMap

# Rewrites the node at the editor's cursor, and says whether it did.
Enabler: TypeAlias = Callable[[Editor, ir.Node, RowMap, CostModel], bool]

ENABLERS: dict[str, Enabler] = {**statistics.ENABLERS, **resizes.ENABLERS, **triangles.ENABLERS, **distances.ENABLERS}
