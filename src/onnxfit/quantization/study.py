"""Everything that is learned about a model before the search, and the means to write and price any plan for it."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager

import onnx_ir as ir

from onnxfit.graph import values
from onnxfit.qdq import selectors
from onnxfit.quantization import calibration, candidates, equalization, forms, grids, pricing, products, static, units
from onnxfit.quantization.forms import Form, Plan
from onnxfit.quantization.grids import Grids
from onnxfit.quantization.regions import Regions
from onnxfit.quantization.running import Running
from onnxfit.quantization.units import Unit
from onnxfit.quantization.weights import Weights
from onnxfit.rewrite.editor import Editor
from onnxfit.samples import Samples
from onnxfit.targets.target import Target

# A plan may be this much slower for each whole of the weights that it saves. 4 bits are asked for to save room as well.
_WORTH_OF_SIZE = 0.02
_WORTH_OF_SIZE_FOR_4_BITS = 1.0
_WEIGHT_OF_A_LOSS = 5
_MOST_DROPPED = 32


class Study:
    """`ladders` has the forms of each layer that can be quantized, and `reasons` says why the others cannot."""

    def __init__(
        self,
        editor: Editor,
        running: Running,
        target: Target,
        offered: Sequence[Form],
        kept: Collection[ir.Node],
        samples: Samples,
    ) -> None:
        self.editor = editor
        self.on_cpu = target.takes_everything
        self._running = running
        self._target = target
        self._samples = samples
        self._units = units.of(editor.model.graph)
        self.layers = [unit for unit in self._units if unit.layer is not None or unit.is_table]
        self.ladders: dict[Unit, list[Form]] = {}
        self.reasons: dict[Unit, str] = {}
        offered = [form for form in offered if forms.first_opset(form) <= editor.opset]
        for unit in self.layers:
            is_kept = unit.node in kept or unit.activation in kept
            self._offer(unit, "--keep-float names it" if is_kept else candidates.ladder(unit, offered, self.on_cpu))
        ops = (
            candidates.CPU_KERNELS
            if self.on_cpu
            else {op for s in (*selectors.BUILT_IN, *target.selectors) for op in s.ops}
        )
        has_static = any(ladder[0] in forms.STATIC for ladder in self.ladders.values())
        followers = [u for u in self._units if has_static and u.node not in kept and candidates.can_follow(u, ops)]

        tensors = dict.fromkeys(value for unit in self._units for value in (*unit.inputs.values(), *unit.outputs))
        self._shapes = calibration.shapes(running, tensors, samples[0])
        calibrated = self._calibrated(followers)
        for unit, ladder in list(self.ladders.items()):
            if ladder[0] in forms.STATIC and not calibrated.has_grids(unit):
                self._offer(unit, "its input or output holds infinities or the fill of a mask")
        self._followers = {unit.node for unit in followers if calibrated.has_grids(unit)}
        self._regions = Regions(self._units, self._followers, self._shapes)
        self._weights = Weights(calibrated)
        devices: Mapping[str, pricing.Device] = pricing.X86 if self.on_cpu else {target.name: pricing.Accelerator()}
        has_4_bits = any(forms.weight_bits(form) == 4 for form in offered)
        self._worth_of_size = _WORTH_OF_SIZE_FOR_4_BITS if has_4_bits else _WORTH_OF_SIZE
        self._pricings = {
            name: pricing.Pricing(self._units, self._shapes, device, one_row=has_4_bits)
            for name, device in devices.items()
        }
        sizes = {u.node: values.nominal_bytes(u.layer.weight if u.layer else u.inputs[0]) for u in self.ladders}
        whole = sum(sizes.values())
        self._weight_shares = {node: size / whole for node, size in sizes.items()}
        if not self.on_cpu:
            self._ask_target()

    def _offer(self, unit: Unit, ladder: list[Form] | str) -> None:
        if isinstance(ladder, str):
            self.ladders.pop(unit, None)
            self.reasons[unit] = ladder
        else:
            self.ladders[unit] = ladder

    def _calibrated(self, followers: Sequence[Unit]) -> Grids:
        """A layer's input is measured along the channels that it reads, and other images along axis 1."""
        statics = [unit for unit, ladder in self.ladders.items() if ladder[0] in forms.STATIC]
        images = dict.fromkeys(value for unit in statics if unit.op != "MatMul" for value in unit.outputs)
        axes: dict[ir.Value, int | None] = {}
        for unit in self._units:
            if unit.layer is None and not images.keys().isdisjoint(unit.inputs.values()):
                images.update(
                    dict.fromkeys(v for v in unit.outputs if values.rank(v) == values.rank(unit.node.inputs[0]))
                )
        for unit in (*statics, *followers):
            for value in (*unit.inputs.values(), *unit.outputs):
                if not values.is_constant(value):
                    axes[value] = 1 if value in images and _has_fixed_channels(value) else None
        dynamic = {
            u.inputs[0]: u.layer.axis for u, ladder in self.ladders.items() if u.layer and ladder[0] in forms.DYNAMIC
        }
        ranges = calibration.ranges(self._running, axes | dynamic, self._samples)
        ranges |= grids.before_relu(self._units, ranges)
        along_channels = {value: found for value, found in ranges.items() if value not in dynamic}
        return Grids(self._units, ranges, equalization.scales(self._units, along_channels, self._shapes))

    def _ask_target(self) -> None:
        """Writes each form everywhere, and gives it up where the target would not run it as one integer op."""
        statics = dict.fromkeys(form for ladder in self.ladders.values() for form in ladder if form in forms.STATIC)
        for form in statics:
            plan = self._everywhere(form)
            with self.tried(plan):
                refused = {node: reason for node in self.extended(plan) if (reason := self._refusal(node))}
            self._followers -= refused.keys()
            self._give_up(form, refused)
        self._regions = Regions(self._units, self._followers, self._shapes)
        for form in statics:
            self._give_up(form, self._after_lost_ops(self._everywhere(form)))
        self._weights.forget()

    def _everywhere(self, form: Form) -> Plan:
        return {unit.node: form for unit, ladder in self.ladders.items() if form in ladder}

    def _give_up(self, form: Form, reasons: Mapping[ir.Node, str]) -> None:
        for unit, ladder in list(self.ladders.items()):
            if unit.node in reasons:
                self._offer(unit, [other for other in ladder if other is not form] or reasons[unit.node])

    def _after_lost_ops(self, plan: Plan) -> dict[ir.Node, str]:
        """The layers whose Q would cost the target the op before them, since a DQ and a Q make any op a group."""
        target = self._target
        writers = {
            unit.node: writer
            for unit in self.ladders
            if unit.node in plan and (writer := unit.inputs[0].producer()) and target.refusal(writer) is None
        }
        with self.tried(plan):
            return {
                node: f"{target.name} would not take the {writer.op_type} before it: {reason}"
                for node, writer in writers.items()
                if target.manager.group(writer) is not None and (reason := target.refusal(writer))
            }

    def _refusal(self, node: ir.Node) -> str | None:
        if reason := self._target.refusal(node):
            return f"{self._target.name} would not take it: {reason}"
        if self._target.partitioning.qdq_groups and self._target.groups.group(node) is None:
            return f"{self._target.name} would not fuse it with its Q and DQs"
        return None

    def paying_ladders(self) -> dict[Unit, list[Form]]:
        """Without the forms and the layers that would cost time even if error did not count."""
        ladders = {u: [form for form in ladder if self._may_pay(u, form)] for u, ladder in self.ladders.items()}
        plan = self.pruned({unit.node: ladder[0] for unit, ladder in ladders.items() if ladder})
        return {unit: ladder for unit, ladder in ladders.items() if unit.node in plan}

    def _may_pay(self, unit: Unit, form: Form) -> bool:
        """A static layer may be slower by itself, and still pay by keeping a region whole."""
        return form in forms.STATIC or all(
            p.share_of(unit.node, form) <= p.share_of(unit.node, None) for p in self._pricings.values()
        )

    def pruned(self, layers: Plan) -> Plan:
        """Without the static layers that a CPU runs faster in float, given their neighbours."""
        static_layers = [node for node, form in layers.items() if form in forms.STATIC and self.on_cpu]
        # The first layers are narrow, and their tensors are large. No single one of them is worth a crossing to drop.
        beginnings = (set(static_layers[:count]) for count in range(min(len(static_layers), _MOST_DROPPED) + 1))
        layers = min(({n: f for n, f in layers.items() if n not in first} for first in beginnings), key=self.cost)
        now = self.cost(layers)
        for node in (*static_layers, *reversed(static_layers)):
            without = {other: form for other, form in layers.items() if other is not node}
            if node in layers and (cost := self.cost(without)) <= now:
                layers, now = without, cost
        return layers

    def round_weights(self, ladders: Mapping[Unit, Sequence[Form]], progress: Callable[[str], None]) -> None:
        self._weights.prepare(self._running, ladders, self._samples, progress)

    def extended(self, layers: Plan) -> Plan:
        """With the ops between the layers."""
        return self._regions.extended(layers)

    def times(self, layers: Plan) -> dict[str, float]:
        """As shares of the float model's, on each machine."""
        plan = self.extended(layers)
        return {name: each.share(plan) for name, each in self._pricings.items()}

    def work(self, unit: Unit) -> float:
        """The layer's share of the float model's time."""
        return statistics.fmean(each.share_of(unit.node, None) for each in self._pricings.values())

    def cost(self, layers: Plan) -> float:
        """What the search makes least: the time on the machine that gains most, while no other machine loses.

        The size counts too, which is all that a table gains.
        """
        saved = sum(self._weight_shares[node] * (1 - forms.weight_bits(form) / 32) for node, form in layers.items())
        shares = self.times(layers).values()
        return min(shares) + _WEIGHT_OF_A_LOSS * max(max(shares) - 1, 0) - self._worth_of_size * saved

    def write(self, layers: Plan) -> None:
        plan = self.extended(layers)
        static.write(self.editor, self._units, plan, self._weights)
        products.write(self.editor, self._units, plan, self._weights)

    @contextmanager
    def tried(self, layers: Plan) -> Iterator[None]:
        """Writes the plan into the model, until the block ends."""
        try:
            self.write(layers)
            self.editor.remove_unread()
            yield
        finally:
            self.editor.undo()


def _has_fixed_channels(value: ir.Value) -> bool:
    known = values.dims(value)
    return known is not None and len(known) > 2 and isinstance(known[1], int)
