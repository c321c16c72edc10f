"""Transform elimination by minimum cut."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import onnx_ir as ir

from onnxfit.errors import unknown_name
from onnxfit.graph import nodes, values
from onnxfit.layout.forms import Change, ExtraForm
from onnxfit.layout.region import Cut, CutRegion
from onnxfit.layout.transforms import Reshapes, Transform, Transposes
from onnxfit.layout.vertices import Demand, Place, Vertices
from onnxfit.qdq import integers, propagation, quantization
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.optimizer import Context, Declined, Optimizer, Selection, Stage

# Costs that rest on stand-in lengths can favour a change and then its opposite. Every round gives a correct model,
# so the cut stops after this many.
_MAX_ROUNDS = 16


@dataclass(frozen=True)
class CutTransposes(Optimizer):
    """Places Transposes where they move the fewest bytes, by minimum cut, and gives ops their form for that layout.

    `forms` names the forms to use beside those that every runtime runs well.
    """

    name = "transpose-cut"
    stage = Stage.LAYOUT

    forms: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for form in self.forms:
            if form not in list(ExtraForm):
                raise unknown_name(f"form for {self.name}", str(form), map(str, ExtraForm))

    def select(self, graph: ir.Graph, context: Context) -> Iterator[Selection | Declined]:
        return _select(Transposes(frozenset(map(ExtraForm, self.forms))), graph, context)


class CutReshapes(Optimizer):
    """Cancels the Reshapes on either side of elementwise ops, by minimum cut."""

    name = "reshape-cut"
    stage = Stage.LAYOUT

    def select(self, graph: ir.Graph, context: Context) -> Iterator[Selection | Declined]:
        return _select(Reshapes(), graph, context) if context.can_write("Reshape") else iter(())


class CutOptimizer(Optimizer):
    """Places one kind of transform where it costs least, by minimum cut."""

    stage = Stage.LAYOUT
    transform: ClassVar[Transform[Any]]  # set it in a subclass, with a name

    def select(self, graph: ir.Graph, context: Context) -> Iterator[Selection | Declined]:
        return _select(self.transform, graph, context)


def _select(transform: Transform[Change], graph: ir.Graph, context: Context) -> Iterator[Selection | Declined]:
    vertices = Vertices(transform, context)
    manager = context.target.groups
    rounds = context.cut_rounds[transform.op]
    visits: Counter[Place] = Counter()
    searched: set[Demand[Change]] = set()
    for node in list(nodes.walk(graph)):
        if node.graph is None or (change := transform.change_made_by(node)) is None:
            continue
        x = nodes.required(node)
        if Demand(Place(x, node.graph), change) in searched or quantization.is_weight(x):
            continue
        region = CutRegion(vertices, manager, node, visits)
        searched.update(Demand(place, standing.change) for place, standing in region.members.items())
        if (cut := region.cut()) is None:
            continue
        if rounds >= _MAX_ROUNDS:
            yield Declined(node, f"the cut has not settled in {_MAX_ROUNDS} rounds")
        else:
            context.cut_rounds[transform.op] = rounds + 1
            yield Selection(tuple(cut.transforms), partial(_apply, transform, cut))


def _apply(transform: Transform[Change], cut: Cut[Change], editor: Editor) -> None:
    # Captures name the values that they carry, so they go before any op replaces one.
    flips = sorted(cut.flips, key=lambda vertex: not isinstance(vertex.key, Place))
    made = [value.producer() for vertex in flips for value in vertex.flip(editor)]
    candidates = dict.fromkeys(node for node in (*cut.transforms, *made) if node is not None)
    left = transform.settle(editor, [node for node in candidates if transform.change_made_by(node) is not None])
    for node in left if cut.wraps_integers else ():
        q = integers.witness(node.outputs[0]) if values.dtype(node.outputs[0]) in quantization.NARROW else None
        if q is not None and (on := quantization.sound_grid(q)) is not None and values.use_count(node.outputs[0]):
            editor.replace_node(node, propagation.wrapped(editor.before(node), node, on, q.domain))
