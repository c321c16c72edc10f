"""From float32 to float16, as far as the outputs bear it."""

from __future__ import annotations

import bisect
import itertools
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxfit import observing
from onnxfit.changes.precision import casts, hazards, probing, running
from onnxfit.changes.precision.casts import Retyping, Types
from onnxfit.changes.precision.hazards import Hazard, Magnitudes
from onnxfit.changes.precision.running import Loss
from onnxfit.changes.refusals import RefusedError
from onnxfit.errors import UnmetError
from onnxfit.graph import nodes, tensors, values
from onnxfit.graph.tensors import Array
from onnxfit.ops import families
from onnxfit.quantities import some
from onnxfit.rewrite.editor import Editor
from onnxfit.runtime.base import Feeds, RunError
from onnxfit.targets.half_precision import LARGEST

_TYPES = Types(ir.DataType.FLOAT, ir.DataType.FLOAT16)
# Three of these can be added up, and none lets anything through a Softmax.
_MASK_FILL = 2.0**14
# Rounding alone costs a deep network about half of this. Past it, single nodes are sought that are to blame.
_USUAL_ERROR = 0.02
_MOST_SEARCHES = 4
_HELD_SAMPLES = 8
_WORTHWHILE_SHARE = 0.75
# The mean and the inverse deviation that a norm may return, which are always float32.
_STATISTICS_OUTPUTS = (1, 2)
_LAYERS = families.CONVOLUTION | {"Attention", "ConvTranspose", "Einsum", "Gemm", "MatMul", "LSTM", "GRU", "RNN"}
# Their results are not meant to be rounded, or their type is not their input's.
_NEVER = families.QDQ | families.RANDOM | {"BitCast", "CastLike", "Constant", "DynamicQuantizeLinear", "EyeLike"}
# ONNX Runtime's own ops that take float16 wherever they take float32.
_EXTENSIONS = frozenset(
    [
        "Attention",
        "BiasGelu",
        "FastGelu",
        "FusedMatMul",
        "Gelu",
        "GroupQueryAttention",
        "MultiHeadAttention",
        "QuickGelu",
        "RotaryEmbedding",
        "SimplifiedLayerNormalization",
        "SkipLayerNormalization",
        "SkipSimplifiedLayerNormalization",
    ]
)


@dataclass(frozen=True)
class Halved:
    """`kept` counts the nodes that stay in float32, by the reason. The `silent` outputs were no evidence."""

    loss: Loss
    narrowed: int
    kept: Mapping[Hazard, int]
    silent: list[str]


class _Pinning(NamedTuple):
    """The nodes that stay in float32, and the loss that is left."""

    pinned: dict[ir.Node, Hazard]
    loss: Loss


def halve(editor: Editor, samples: Iterable[Feeds], max_error: float, extremes: Iterable[Feeds] = ()) -> Halved:
    """Tries plans on copies until one keeps the error on every sample within the bound, and then applies it.

    `samples` is read several times. On the `extremes` no error is measured, but nothing may overflow or vanish.
    """
    model = editor.model
    for node in nodes.walk(model.graph):
        if nodes.op(node) in families.QUANTIZE:
            raise RefusedError(node, "quantizes an activation, and a Cast beside it would keep runtimes from fusing it")
    try:
        search = _Search(model, samples, extremes)
        plan = search.within(max_error)
        chosen = _choose(model.graph, plan.pinned)
        _apply(editor, chosen)
        running.run(model, list(itertools.islice(samples, 1)))
    except RunError as error:
        raise UnmetError(f"float16 is chosen by running the model, and ONNX Runtime fails on it: {error}") from error
    return Halved(plan.loss, len(chosen), Counter(plan.pinned.values()), search.silent)


class _Search:
    """Searches on a few samples, and takes on any of the others that its plan then fails on."""

    def __init__(self, model: ir.Model, samples: Iterable[Feeds], extremes: Iterable[Feeds]) -> None:
        self._model = model
        self._samples = samples
        self._trials = list(itertools.islice(samples, _HELD_SAMPLES))
        self._expected = running.run(model, self._trials)
        self.silent = running.silent(self._expected)
        if (random := next(filter(families.is_random, nodes.walk(model.graph)), None)) is not None:
            again = running.run(model, self._trials)
            if running.worst(self._expected, again).error:
                raise RefusedError(random, "makes the outputs random; pass inputs that silence it with --data")
        self._usual = Magnitudes.over(probing.magnitudes(model, samples))
        self._extreme = Magnitudes.over(probing.magnitudes(model, extremes, may_fail=True))

    def within(self, bound: float) -> _Pinning:
        plan = self._on_trials(bound)
        others = itertools.islice(self._samples, _HELD_SAMPLES, None)
        while batch := list(itertools.islice(others, _HELD_SAMPLES)):
            expected = running.run(self._model, batch)
            self.silent = [name for name in running.silent(expected) if name in self.silent]
            loss = running.loss(self._halved(_choose(self._model.graph, plan.pinned)), batch, expected)
            if loss.error > bound:
                self._trials += batch
                self._expected += expected
                return self.within(bound)
            plan = plan._replace(loss=max(plan.loss, loss))
        return plan

    def _hazards(self, *, clamp_masks: bool) -> dict[ir.Node, Hazard]:
        return hazards.find(self._model.graph, self._usual, self._extreme, clamp_masks=clamp_masks)

    def _on_trials(self, bound: float) -> _Pinning:
        graph = self._model.graph
        aim = min(bound, _USUAL_ERROR)
        plan = self._pinning(self._hazards(clamp_masks=True))
        if plan.loss.error > aim and (safer := self._hazards(clamp_masks=False)) != plan.pinned:
            plan = self._better(plan, self._pinning(safer), bound)
        first_loss = plan.loss
        culprits: list[ir.Node] = []
        while plan.loss.error > aim and len(culprits) < _MOST_SEARCHES and (chosen := _choose(graph, plan.pinned)):
            culprit = self._culprit(chosen, aim)
            culprits.append(culprit)
            readers = (reader for value in culprit.outputs for reader in value.consumers())
            safer = {**dict.fromkeys([culprit, *readers], Hazard.SENSITIVE), **plan.pinned}
            if (better := self._better(plan, self._pinning(safer), bound)) is plan:
                break
            plan = better
        if plan.loss.error > bound:
            raise _too_lossy(first_loss, bound, culprits)
        return plan

    def _pinning(self, pinned: dict[ir.Node, Hazard]) -> _Pinning:
        return _Pinning(pinned, self._loss(_choose(self._model.graph, pinned)))

    @staticmethod
    def _better(plan: _Pinning, safer: _Pinning, bound: float) -> _Pinning:
        """Where the error is spread over all the nodes, more Casts buy little."""
        is_worth_it = plan.loss.error > bound or safer.loss.error < _WORTHWHILE_SHARE * plan.loss.error
        return safer if is_worth_it else plan

    def _culprit(self, chosen: Mapping[ir.Node, Retyping], bound: float) -> ir.Node:
        """The first node that takes the error past the bound, when the nodes go to float16 in order."""

        def is_past(last: int) -> bool:
            return self._loss(dict(itertools.islice(chosen.items(), last + 1))).error > bound

        return list(chosen)[bisect.bisect_left(range(len(chosen) - 1), True, key=is_past)]

    def _loss(self, chosen: Mapping[ir.Node, Retyping]) -> Loss:
        return running.loss(self._halved(chosen), self._trials, self._expected)

    def _halved(self, chosen: Mapping[ir.Node, Retyping]) -> ir.Model:
        editor = observing.copy_of(self._model)
        twins = dict(zip(nodes.walk(self._model.graph), nodes.walk(editor.model.graph), strict=True))
        _apply(editor, {twins[node]: retyping for node, retyping in chosen.items()})
        return editor.model


def _too_lossy(loss: Loss, bound: float, culprits: list[ir.Node]) -> UnmetError:
    change = f"by {loss.error:.2%}" if np.isfinite(loss.error) else "in shape, or to NaN or infinity"
    return UnmetError(
        f"float16 changes output '{loss.output}' {change}, past the bound of {bound:.2%}, and it does not help to keep "
        f"{some(list(map(nodes.named, culprits)))} in float32. "
        "Pass real inputs with --data, or allow more with --max-error"
    )


def _choose(graph: ir.Graph, pinned: Mapping[ir.Node, Hazard]) -> dict[ir.Node, Retyping]:
    retypings = {
        node: retyping for node in nodes.walk(graph) if node not in pinned and (retyping := _retyping(node)) is not None
    }
    return casts.choose(graph, _TYPES, retypings)


def _retyping(node: ir.Node) -> Retyping | None:
    op = nodes.op(node)
    is_typed = all(values.dtype(value) is not None for value in (*nodes.present(node), *nodes.results(node)))
    if op in _NEVER or nodes.bodies(node) or not is_typed:
        return None
    if node.version:
        ports = casts.narrowable_ports(node, _TYPES)
        inputs = [port.position for port in ports if not port.is_output]
        outputs = [port.position for port in ports if port.is_output]
    elif node.op_type in _EXTENSIONS and node.domain in ("", "com.microsoft"):
        inputs = [index for index, value in enumerate(node.inputs) if values.dtype(value) is _TYPES.wide]
        statistics = _STATISTICS_OUTPUTS if node.op_type.endswith("LayerNormalization") else ()
        outputs = [
            i for i, value in enumerate(node.outputs) if values.dtype(value) is _TYPES.wide and i not in statistics
        ]
    else:
        return None
    if op in casts.INDIFFERENT:
        inputs = []
    elif op == "Resize":  # the others are coordinates
        inputs = [index for index in inputs if index == 0]
    if not inputs and not outputs:
        return None
    weights = (nodes.required(node, index) for index in inputs if values.is_constant(node.inputs[index]))
    is_heavy = op in _LAYERS or any(values.nominal_bytes(weight) > tensors.SMALL_BYTES for weight in weights)
    return Retyping(inputs, outputs, None if is_heavy else 1)


def _apply(editor: Editor, chosen: Mapping[ir.Node, Retyping]) -> None:
    for node in chosen:
        if nodes.op(node) == "Clip":
            _limit_bounds(editor, node)
    casts.apply(editor, _TYPES, chosen, _in_range)
    editor.finish()
    editor.restart()


def _limit_bounds(editor: Editor, clip: ir.Node) -> None:
    """A bound that float16 never reaches becomes its largest number, where a mask fill would become a smaller one."""
    for index, bound in enumerate(clip.inputs):
        number = values.scalar(bound) if index else None
        if bound is not None and number is not None and abs(number) > LARGEST:
            editor.set_input(clip, index, editor.before(clip).constant_like(bound, np.sign(number) * LARGEST))


def _in_range(constant: Array) -> Array:
    """Only mask fills, and what caps a mask from above, are out of range here."""
    limit = LARGEST if constant.max(initial=0) > LARGEST else _MASK_FILL
    return np.where(np.abs(constant) > LARGEST, np.sign(constant) * limit, constant)
