"""The one table of named optimizers."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from onnxfit.changes.precision import integers
from onnxfit.cleanup import (
    activations,
    affine,
    chains,
    control_flow,
    dead,
    duplicates,
    folding,
    gates,
    idioms,
    layer_norm,
    layers,
    noops,
    pools,
    spellings,
)
from onnxfit.errors import UsageError, unknown_name
from onnxfit.layout import cut, pointwise, transposes
from onnxfit.qdq import constants, dropping, fusion, pairs, propagation, rounding, unsigned
from onnxfit.qdq.groups import Selector
from onnxfit.rewrite.optimizer import Optimizer
from onnxfit.speed import (
    blocking,
    bypass,
    elementwise,
    hoisting,
    lifting,
    narrowing,
    rows,
    siblings,
    softmax,
    subpixel,
    taps,
    upsampling,
    widening,
)
from onnxfit.targets import attributes, casts, decompositions, half_precision
from onnxfit.targets.target import Target
from onnxfit.transformers import (
    decoders,
    grouping,
    guards,
    heads,
    multi_head,
    norms,
    projections,
    simplification,
    slow_fusions,
)

# Within a stage, optimizers run in this order.
BUILT_IN: tuple[type[Optimizer], ...] = (
    control_flow.InlineFunctions,
    unsigned.GuardSaturation,
    dead.RemoveDeadCode,
    pools.SettleCeilMode,
    folding.FoldShapes,
    noops.RemoveNoOps,
    folding.FoldConstants,
    constants.FoldQ,
    control_flow.SimplifyControlFlow,
    activations.FuseActivations,
    norms.RespellNorms,
    layer_norm.FuseLayerNorm,
    chains.MergeChains,
    idioms.SimplifyIdioms,
    gates.FactorGates,
    transposes.MergeTransposes,
    layers.FoldPads,
    layers.FuseGemm,
    affine.FoldAffine,
    hoisting.MergeLinear,
    siblings.MergeSiblings,
    narrowing.NarrowToSlice,
    spellings.PlainConstants,
    pairs.RemoveRedundantActivations,
    pairs.RemoveDqQPairs,
    pairs.MergeUnequalPairs,
    pairs.RemoveQDqPairs,
    rounding.RoundInFloat,
    simplification.SimplifyAttention,
    duplicates.MergeDuplicates,
    heads.SettleHeads,
    unsigned.Uint8Activations,
    unsigned.Uint16Activations,
    unsigned.Uint8Weights,
    half_precision.ClampMasks,
    half_precision.ClampFills,
    cut.CutTransposes,
    pointwise.PixelLayers,
    cut.CutReshapes,
    transposes.AbsorbTransposes,
    layers.FlattenLinear,
    narrowing.SplitConvOutputs,
    subpixel.ConvolveBeforeShuffle,
    bypass.BypassPRelu,
    lifting.LiftConvolutions,
    widening.WidenChannels,
    taps.TapsAsChannels,
    blocking.BlockedCut,
    transposes.LowerTransposeRank,
    casts.CastFirst,
    casts.DequantizeInputs,
    attributes.StateAttributes,
    decompositions.Decompose,
    integers.NarrowIntegers,
    constants.ConstantFoldingDq,
    constants.QuantizeWeights,
    propagation.PropagateQdq,
    propagation.WrapIntegerOps,
    dropping.DropQdq,
    slow_fusions.FloatSoftmax,
    fusion.FuseQLinear,
    fusion.FuseMicrosoft,
    pairs.FillZeroPoints,
    pairs.UniqueDq,
    multi_head.FuseAttention,
    grouping.ShareKeyHeads,
    guards.MoveGuards,
    decoders.ShareMasks,
    decoders.TieEmbeddings,
    projections.MergeProjections,
    slow_fusions.ResidualSum,
    softmax.SpellSoftmax,
    rows.FoldRows,
    upsampling.FastUpsampling,
    elementwise.FastElementwise,
)

_TRUTHS = {"true": True, "false": False}
_ALIASES = {"constantfoldingdq": "fold-dq"}  # ONNX Runtime's name for it


class Registry:
    """Maps names to optimizers, each created on first request. Registries share nothing."""

    def __init__(self) -> None:
        self._classes = {kind.name: kind for kind in BUILT_IN}
        self._instances: dict[str, Optimizer] = {}
        self._selectors: list[Selector] = []

    def register(self, optimizer: Optimizer | type[Optimizer]) -> None:
        """Adds your own. It runs last in its stage, and by default unless it says otherwise or is not exact."""
        kind = optimizer if isinstance(optimizer, type) else type(optimizer)
        if not issubclass(kind, Optimizer) or not isinstance(getattr(kind, "name", None), str):
            raise UsageError(f"{kind.__name__} has to subclass onnxfit.Optimizer and have a name")
        if any(_spelling(kind.name) == _spelling(name) for name in self._classes):
            raise UsageError(f"there is already a pass named '{kind.name}'")
        self._classes[kind.name] = kind
        if isinstance(optimizer, Optimizer):
            self._instances[kind.name] = optimizer

    def register_selector(self, selector: Selector) -> None:
        """Adds a kind of QDQ group. For its ops it takes the place of the target's and the built-in one."""
        if not isinstance(selector, Selector):
            raise UsageError(f"expected an onnxfit.qdq.Selector, not {type(selector).__name__}")
        self._selectors.append(selector)

    def extend(self, target: Target) -> Target:
        """The target, with the selectors that were registered."""
        return dataclasses.replace(target, selectors=(*target.selectors, *self._selectors))

    def classes(self) -> list[type[Optimizer]]:
        """In the order that they run in."""
        return sorted(self._classes.values(), key=lambda kind: kind.stage)

    def resolve(self, name: str) -> str:
        """The registered spelling of a name."""
        wanted = _ALIASES.get(_spelling(name), _spelling(name))
        if (found := next((known for known in self._classes if _spelling(known) == wanted), None)) is None:
            raise unknown_name("pass", name, self._classes)
        return found

    def get(self, name: str, options: Mapping[str, Any] | None = None) -> Optimizer:
        """Options may be given as text, as they are on a command line."""
        name = self.resolve(name)
        if name not in self._instances:
            self._instances[name] = self._classes[name]()
        optimizer = self._instances[name]
        defaults = {entry.name: getattr(optimizer, entry.name) for entry in dataclasses.fields(optimizer)}
        changed = {}
        for key, value in (options or {}).items():
            if (field := key.strip().lower().replace("-", "_")) not in defaults:
                raise unknown_name(f"option of {name}", key, defaults)
            changed[field] = _like(defaults[field], value, f"{name}.{field}")
        return dataclasses.replace(optimizer, **changed) if changed else optimizer


def _spelling(name: str) -> str:
    return name.strip().lower().replace("_", "-")


def _like(default: Any, value: Any, key: str) -> Any:
    if isinstance(default, tuple):
        items = value.split(",") if isinstance(value, str) else value if isinstance(value, list | tuple) else [value]
        return tuple(item.strip() if isinstance(item, str) else item for item in items)
    if not isinstance(value, str) or not isinstance(default, int | float):
        return value
    try:
        return _TRUTHS[value.strip().lower()] if isinstance(default, bool) else type(default)(value)
    except (KeyError, ValueError):
        raise UsageError(f"option {key} has to be of type {type(default).__name__}, not '{value}'") from None
