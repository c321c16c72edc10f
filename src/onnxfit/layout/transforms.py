"""The two kinds of transform that the cut places: Transposes, and Reshapes around elementwise ops."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Generic, NamedTuple, Protocol

import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.graph.dims import Dims
from onnxfit.layout import equivalents, forms
from onnxfit.layout.forms import Change, Entry, ExtraForm, Form, Inputs
from onnxfit.ops import families, permutations
from onnxfit.ops.permutations import Perm, permuted
from onnxfit.qdq import quantization, weights
from onnxfit.rewrite import build
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.optimizer import Context
from onnxfit.shapes import infer


class Transform(Protocol[Change]):
    """A change says how to get a tensor's other form from the tensor."""

    op: str
    crosses_subgraphs: bool

    def change_made_by(self, node: ir.Node) -> Change | None:
        """None if the node is not a transform of this kind."""

    def undoing(self, change: Change, value: ir.Value) -> Change:
        """The change that leads back to `value`."""

    def fits(self, change: Change, value: ir.Value) -> bool:
        """False for a broadcast operand, which has to be changed for its reader alone."""

    def weight(self, change: Change, value: ir.Value) -> int:
        """What making the change costs on one run. 0 if it is not worth a place in the cut."""

    def form(self, node: ir.Node, input_index: int | None, change: Change, context: Context) -> Form[Change] | None:
        """The node's other form, given the change of one input, or of its output."""

    def make(self, editor: Editor, value: ir.Value, change: Change) -> ir.Value: ...

    def settle(self, editor: Editor, made: Sequence[ir.Node]) -> list[ir.Node]:
        """Cancels and shares these transforms, and returns the ones that are left."""


class _Derived(NamedTuple, Generic[Change]):
    """A tensor that one change makes from `root`, for readers in `graph`."""

    root: ir.Value
    graph: ir.Graph
    change: Change


class _Transposed(NamedTuple):
    value: ir.Value
    perm: Perm  # that made it from its root


def _writers(written: Mapping[_Derived[Change], ir.Value]) -> list[ir.Node]:
    """Where the changes cancel, the root serves and nothing is written."""
    return [node for wanted, value in written.items() if value is not wanted.root and (node := value.producer())]


class Transposes:
    op = "Transpose"
    crosses_subgraphs = True

    def __init__(self, extra_forms: frozenset[ExtraForm] = frozenset()) -> None:
        self._extra_forms = extra_forms

    def change_made_by(self, node: ir.Node) -> Perm | None:
        return permutations.perm_of(node) if nodes.op(node) == "Transpose" and infer.is_sound(node) else None

    def undoing(self, change: Perm, value: ir.Value) -> Perm:
        return permutations.inverse(change)

    def fits(self, change: Perm, value: ir.Value) -> bool:
        return values.rank(value) in (None, len(change))

    def weight(self, change: Perm, value: ir.Value) -> int:
        known = values.dims(value)
        padded = None if known is None else (1,) * (len(change) - len(known)) + known
        return values.nominal_bytes(value) if permutations.moves_data(change, padded) else 0

    def form(self, node: ir.Node, input_index: int | None, change: Perm, context: Context) -> Form[Perm] | None:
        return equivalents.other_form(Entry(node, change, input_index, context, self._extra_forms))

    def make(self, editor: Editor, value: ir.Value, change: Perm) -> ir.Value:
        if weights.is_rearrangeable(value):
            return weights.transposed(editor, value, change)
        rank = values.rank(value)
        missing = 0 if rank is None else len(change) - rank
        return editor.op("Transpose", build.unsqueeze(editor, value, range(missing)), perm=change)

    def settle(self, editor: Editor, made: Sequence[ir.Node]) -> list[ir.Node]:
        """Each tensor is transposed once for each order of its longer axes, right after it is written."""
        origins = {node: self._origin(node) for node in made if node.graph is not None}
        by_order: dict[_Derived[Perm], _Transposed] = {}
        written: dict[_Derived[Perm], ir.Value] = {}
        for wanted in dict.fromkeys(origins.values()):
            root, graph, perm = wanted
            known = values.dims(root)
            order = wanted._replace(change=tuple(axis for axis in perm if known is None or known[axis] != 1))
            base = by_order.get(order, _Transposed(root, tuple(range(len(perm)))))
            rest = permuted(permutations.inverse(base.perm), perm)
            written[wanted] = build.transpose(editor.after(base.value, graph), base.value, rest)
            by_order.setdefault(order, _Transposed(written[wanted], perm))
        for node, wanted in origins.items():
            editor.replace(node.outputs[0], written[wanted])
        return _writers(written)

    def _origin(self, node: ir.Node) -> _Derived[Perm]:
        root = nodes.required(node)
        perm = self.change_made_by(node)
        assert perm is not None
        assert node.graph is not None
        while (inner := root.producer()) and inner.graph is node.graph and (earlier := self.change_made_by(inner)):
            root = nodes.required(inner)
            perm = permuted(earlier, perm)
        return _Derived(root, node.graph, perm)


class Reshapes:
    """A Reshape moves no data, so the cut counts nodes."""

    op = "Reshape"
    crosses_subgraphs = False

    def change_made_by(self, node: ir.Node) -> Dims | None:
        if nodes.op(node) not in families.RESHAPING:
            return None
        before = values.dims(node.inputs[0])
        after = values.dims(node.outputs[0])
        return after if before is not None and after is not None and _interchangeable(before, after) else None

    def undoing(self, change: Dims, value: ir.Value) -> Dims:
        return values.known_dims(value)

    def fits(self, change: Dims, value: ir.Value) -> bool:
        return True

    def weight(self, change: Dims, value: ir.Value) -> int:
        return 1

    def form(self, node: ir.Node, input_index: int | None, change: Dims, context: Context) -> Form[Dims] | None:
        op = nodes.op(node)
        if self.change_made_by(node) is not None:  # a Reshape to or from a third shape serves either side
            before = values.known_dims(node.inputs[0])
            after = values.known_dims(node.outputs[0])
            if input_index is None and _interchangeable(before, change):
                return Form({}, {0: change}, lambda e, x: build.reshape(e, forms.first(x), change))
            if input_index == 0 and _interchangeable(change, after):
                return Form({0: change}, {}, lambda e, x: build.reshape(e, forms.first(x), after))
            return None
        if op not in families.ELEMENTWISE and not (op in families.QDQ and quantization.is_per_tensor(node)):
            return None
        if (own := values.dims(node.outputs[0])) is None:
            return None
        operands = range(len(node.inputs) if op in families.BROADCASTING else 1)
        data = [index for index in operands if values.dims(node.inputs[index]) == own]
        others = [values.dims(node.inputs[index]) for index in operands if index not in data]
        if input_index not in (None, *data) or not all(_trails(d, own) and _trails(d, change) for d in others):
            return None

        def write(editor: Editor, inputs: Inputs) -> Sequence[ir.Value]:
            return editor.copy(node, inputs, **({"axis": None} if op in families.QDQ else {})).outputs

        return Form(dict.fromkeys(data, change), {0: change}, write) if data else None

    def make(self, editor: Editor, value: ir.Value, change: Dims) -> ir.Value:
        if weights.is_rearrangeable(value) and weights.channel_axis(value) is None:
            shape = [dim for dim in change if isinstance(dim, int)]
            return weights.rearranged(editor, value, shape, tuple(range(len(shape))), shape, None)
        return build.reshape(editor, value, change)

    def settle(self, editor: Editor, made: Sequence[ir.Node]) -> list[ir.Node]:
        origins = {node: self._origin(node) for node in made}
        written = {
            wanted: build.reshape(editor.after(wanted.root, wanted.graph), wanted.root, wanted.change)
            for wanted in dict.fromkeys(origins.values())
        }
        for node, wanted in origins.items():
            editor.replace(node.outputs[0], written[wanted])
        return _writers(written)

    def _origin(self, node: ir.Node) -> _Derived[Dims]:
        root = nodes.required(node)
        after = values.known_dims(node.outputs[0])
        assert node.graph is not None
        while (inner := root.producer()) and inner.graph is node.graph and self.change_made_by(inner) is not None:
            if not _interchangeable(values.known_dims(inner.inputs[0]), after):
                break
            root = nodes.required(inner)
        return _Derived(root, node.graph, after)


def _interchangeable(a: Dims, b: Dims) -> bool:
    return build.can_reshape(a, b) and build.can_reshape(b, a)


def _trails(operand: Dims | None, dims: Dims) -> bool:
    """Whether a broadcast operand spans exactly the last axes, as a bias does."""
    if operand is None or len(operand) > len(dims):
        return False
    while operand and operand[0] == 1:
        operand = operand[1:]
    return not operand or dims[-len(operand) :] == operand
