"""Exact rewrites that do not pay by themselves, but let a region hold an op that it otherwise could not."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

import onnx_ir as ir

from onnxfit.rewrite.editor import Editor
from onnxfit.splitting.rows import RowMap
from onnxfit.splitting.staging import distances, resizes, statistics, triangles

# Rewrites the node at the editor's cursor, and says whether it did.
Stager: TypeAlias = Callable[[Editor, ir.Node, RowMap], bool]

STAGERS: dict[str, Stager] = {**statistics.STAGERS, **resizes.STAGERS, **triangles.STAGERS, **distances.STAGERS}
