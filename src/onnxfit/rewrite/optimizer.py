"""What an optimizer is: a name, an exactness class, options, and a selection step that edits nothing."""

from __future__ import annotations

import enum
import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol, TypeAlias

import onnx_ir as ir

from onnxfit.graph import nodes, normalize, values
from onnxfit.graph.tensors import Array
from onnxfit.rewrite.editor import Editor
from onnxfit.shapes import infer

ANY_OP = "*"


class Exactness(enum.StrEnum):
    EXACT = "exact"  # up to float reassociation
    ROUNDING = "rounding"  # by one quantization step
    LOSSY = "lossy"


class Stage(enum.IntEnum):
    """Optimizers run stage by stage, and the stages repeat until nothing changes."""

    CLEANUP = 1
    LAYOUT = 2
    LOWERING = 3
    FUSION = 4  # waits until the model is split, since a fused op hides the structure that a split needs


@dataclass(frozen=True)
class Selection:
    """A rewrite that has been decided but not made. The first node is the one that it is about.

    With `is_required`, the model may not load without it, so it stands whatever the target says.
    """

    nodes: tuple[ir.Node, ...]
    apply: Callable[[Editor], None]
    is_required: bool = False

    @staticmethod
    def replacing(node: ir.Node, build: Callable[[Editor], ir.Value | Sequence[ir.Value]]) -> Selection:
        """Replaces the node's outputs by what `build` returns; new nodes go just before it."""
        return Selection((node,), lambda editor: editor.replace_node(node, build(editor.before(node))))

    @staticmethod
    def bypassing(node: ir.Node, value: ir.Value) -> Selection:
        return Selection.replacing(node, lambda _: value)


@dataclass(frozen=True)
class Declined:
    """The pattern is there, but a precondition could not be proven or the rewrite would not pay."""

    node: ir.Node
    reason: str


Decision: TypeAlias = Selection | Declined | None


class Device(Protocol):
    """What rewrites may ask about the target."""

    @property
    def channels_last(self) -> bool: ...

    @property
    def resizes_any_axis(self) -> bool: ...

    @property
    def cost_model(self) -> str: ...

    @property
    def loops(self) -> bool: ...

    @property
    def takes_everything(self) -> bool: ...

    @property
    def groups(self) -> Any:
        """The `SelectorManager` that finds QDQ groups. Its package lies above this one."""

    def judged_as(self, node: ir.Node) -> ir.Node: ...

    def lists(self, op: str) -> bool: ...

    def takes(self, op: str, tensor: ir.Value) -> bool: ...

    def allows(self, op: str, attribute: str, value: object) -> bool: ...

    def refuses_rank(self, rank: int) -> bool: ...

    def fixes(self, node: ir.Node) -> list[str | None]: ...

    def refusal(self, node: ir.Node) -> str | None: ...

    def is_fatal(self, node: ir.Node) -> bool: ...


@dataclass
class Context:
    """What a selection step may consult. It lives for one run on one model."""

    model: ir.Model
    target: Device
    evaluate: Callable[[ir.Node], list[Array] | None]
    weight_bytes: int
    folded_growth: int = 0
    missing_kernel: Callable[[ir.Node], str | None] = lambda _: None
    # The ops that a stock session runs for the model as it was given, or None if that is not known.
    stock_ops: Callable[[], frozenset[str] | None] = lambda: None
    cut_rounds: Counter[str] = field(default_factory=Counter, init=False)  # by transform: walks that changed anything
    opset: int = field(init=False)

    def __post_init__(self) -> None:
        self.opset = normalize.default_opset(self.model)

    def can_write(self, *ops: str) -> bool:
        """Whether both the model's opset and the target have these ops.

        This is a first look by name. All other conditions are put to the nodes once they are written.
        """
        return all(normalize.schema(op, self.opset) is not None and self.target.lists(op) for op in ops)

    def shape(self, value: ir.Value) -> tuple[int | str, ...] | None:
        """The inferred shape, or None if not even the rank is known. Equal strings are equal dynamic lengths."""
        if (known := values.dims(value)) is None:
            return None
        return tuple(dim if isinstance(dim, int) else str(dim) for dim in known)

    def dtype(self, value: ir.Value) -> ir.DataType | None:
        """The inferred element type of a tensor."""
        return values.dtype(value)

    def constant(self, value: ir.Value | None) -> Array | None:
        """The contents of a constant, read-only. None for anything else, such as a weight that callers may feed."""
        if (held := values.array(value)) is None:
            return None
        view = held.view()
        view.flags.writeable = False
        return view


Rule: TypeAlias = Callable[[ir.Node, Context], Decision]


def rule_for(op: str, rules: Mapping[str, Rule]) -> Rule | None:
    return rules.get(op) or rules.get(ANY_OP)


@dataclass(frozen=True)
class Optimizer:
    """Subclass this, as a frozen dataclass whose fields are the options.

    The docstring's first paragraph is the description that users see.
    """

    name: ClassVar[str]
    exactness: ClassVar[Exactness] = Exactness.EXACT
    stage: ClassVar[Stage] = Stage.CLEANUP
    default: ClassVar[bool] = True
    conflicts: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def description(cls) -> str:
        return " ".join((inspect.getdoc(cls) or "").partition("\n\n")[0].split())

    def select(self, graph: ir.Graph, context: Context) -> Iterator[Selection | Declined]:
        """Decides, without editing, for the graph and those nested in it.

        The driver applies each selection, or declines it, before it asks for the next.
        """
        raise NotImplementedError

    def repairs(self, node: ir.Node, context: Context) -> bool:
        """Whether this will make the target take a node that it refuses, so that others may write the node."""
        return set(context.target.fixes(node)) == {self.name}


@dataclass(frozen=True)
class NodeOptimizer(Optimizer):
    """An optimizer made of rules that each look at one node. Neighbouring ones share a walk of the graph."""

    def rules(self) -> Mapping[str, Rule]:
        """By op; ANY_OP stands for every op."""
        raise NotImplementedError

    def select(self, graph: ir.Graph, context: Context) -> Iterator[Selection | Declined]:
        rules = self.rules()
        for node in list(nodes.walk(graph)):
            rule = rule_for(nodes.op(node), rules)
            if rule and node.graph is not None and infer.is_sound(node) and (decision := rule(node, context)):
                yield decision

    def repairs(self, node: ir.Node, context: Context) -> bool:
        return super().repairs(node, context) and self.rewrites(node, context)

    def rewrites(self, node: ir.Node, context: Context) -> bool:
        rule = rule_for(nodes.op(node), self.rules())
        return rule is not None and isinstance(rule(node, context), Selection)
