"""The clean-up that a change needs first, so that it finds parameters as constants."""

from __future__ import annotations

from onnxfit.cleanup import control_flow, dead, folding, noops, pools
from onnxfit.rewrite.optimizer import Optimizer

# These leave the arithmetic on shapes alone.
STRUCTURE: tuple[Optimizer, ...] = (control_flow.InlineFunctions(), dead.RemoveDeadCode())

CONSTANTS: tuple[Optimizer, ...] = (
    *STRUCTURE,
    pools.SettleCeilMode(),
    folding.FoldShapes(),
    noops.RemoveNoOps(),
    folding.FoldConstants(),
    control_flow.SimplifyControlFlow(),
)
