"""Runs optimizers to a fixed point and keeps the record of what each did."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import onnx_ir as ir

from onnxfit.graph import nodes
from onnxfit.rewrite import admission
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.optimizer import (
    Context,
    Decision,
    Declined,
    NodeOptimizer,
    Optimizer,
    Rule,
    Selection,
    Stage,
    rule_for,
)
from onnxfit.shapes import infer

_MAX_ROUNDS = 50
_MAX_REWRITES_PER_NODE = 200
_SMALLEST_COUNTED_MODEL = 10


class PassError(Exception):
    """An optimizer raised, or would not settle. The model is half edited and has to be dropped."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(f"{name}: {reason}")
        self.name = name
        self.reason = reason


class EditLimitError(Exception):
    """A replay has made as many edits as it was asked to."""


class _NamedRule(NamedTuple):
    name: str  # of its optimizer
    rule: Rule


class Driver:
    def __init__(
        self,
        context: Context,
        progress: Callable[[str], None] = lambda _: None,
        edit_limit: int | None = None,
    ) -> None:
        self.context = context
        self.editor = Editor(context.model)
        self.history: list[str] = []  # for each edit, the optimizer that made it
        self.declined: defaultdict[str, dict[ir.Node, str]] = defaultdict(dict)
        self._progress = progress
        self._current = ""
        self._edit_limit = edit_limit
        self._loaded_nodes = sum(1 for _ in nodes.walk(context.model.graph))
        self._scheduled: Sequence[Optimizer] = ()

    def run(self, optimizers: Sequence[Optimizer]) -> None:
        """Settles each stage before the next runs, and starts over when a later one changes anything."""
        self._scheduled = optimizers
        stages = {s: self._steps([o for o in optimizers if o.stage is s]) for s in Stage}
        settled_at: dict[Callable[[], None], int] = {}

        def is_due(step: Callable[[], None]) -> bool:
            return settled_at.get(step) != len(self.history)

        for _ in range(_MAX_ROUNDS * len(stages)):
            stage = next((stage for stage, steps in stages.items() if any(map(is_due, steps))), None)
            if stage is None:
                return
            for step in filter(is_due, stages[stage]):
                settled_at[step] = len(self.history)
                self._progress(stage.name.lower())
                with self._blaming_the_pass():
                    step()
        raise PassError(self.history[-1], "it kept changing the model")

    def apply(self, name: str, selection: Selection) -> list[ir.Node]:
        """Makes an edit that the user asked for, whatever the target says of it."""
        self._begin(name, selection)
        return self._commit(name)

    def _begin(self, name: str, selection: Selection) -> None:
        if len(self.history) == self._edit_limit:
            raise EditLimitError
        self._current = name
        selection.apply(self.editor)

    def _commit(self, name: str) -> list[ir.Node]:
        self.history.append(name)
        size = _SMALLEST_COUNTED_MODEL + max(self._loaded_nodes, self.editor.inlined_nodes)
        if len(self.history) > _MAX_REWRITES_PER_NODE * size:
            raise PassError(name, "it kept changing the model")
        return self.editor.finish()

    def _attempt(self, name: str, selection: Selection) -> list[ir.Node] | None:
        """An edit that is undone leaves no history, so it is tried again only after some other edit."""
        editor = self.editor
        commits = editor.commits
        self._begin(name, selection)
        editor.remove_unread()
        can_undo = editor.commits == commits and not selection.is_required
        if not can_undo or (reason := admission.objection(editor, self.context, self._scheduled)) is None:
            return self._commit(name)
        subjects = [*selection.nodes, *editor.journal.touched]
        editor.undo()
        if (subject := next((node for node in subjects if node.graph is not None), None)) is not None:
            self.declined[name][subject] = reason
        return None

    @contextmanager
    def _blaming_the_pass(self) -> Iterator[None]:
        try:
            yield
        except (MemoryError, OSError, PassError, EditLimitError):
            raise
        except Exception as error:
            raise PassError(self._current, f"it raised {type(error).__name__}: {error}") from error

    def _steps(self, optimizers: Sequence[Optimizer]) -> list[Callable[[], None]]:
        steps: list[Callable[[], None]] = []
        for is_local, group in itertools.groupby(optimizers, lambda o: isinstance(o, NodeOptimizer)):
            if is_local:
                steps.append(self._sweep_step([o for o in group if isinstance(o, NodeOptimizer)]))
            else:
                steps += map(self._whole_graph_step, group)
        return steps

    def _whole_graph_step(self, optimizer: Optimizer) -> Callable[[], None]:
        def step() -> None:
            self.refresh()
            self.declined.pop(optimizer.name, None)
            self._current = optimizer.name
            for decision in optimizer.select(self.context.model.graph, self.context):
                self._settle(optimizer.name, decision)

        return step

    def _sweep_step(self, optimizers: Sequence[NodeOptimizer]) -> Callable[[], None]:
        tables = [(optimizer.name, optimizer.rules()) for optimizer in optimizers]

        @functools.cache
        def rules_for(op: str) -> list[_NamedRule]:
            return [_NamedRule(name, rule) for name, table in tables if (rule := rule_for(op, table))]

        def step() -> None:
            for optimizer in optimizers:
                self.declined.pop(optimizer.name, None)
            self._sweep(self.context.model.graph, rules_for)

        return step

    def _sweep(self, graph: ir.Graph, rules_for: Callable[[str], list[_NamedRule]]) -> None:
        """One walk in order. New nodes are visited next, so a chain of any length folds in one walk."""
        pending = deque(graph)
        while pending:
            node = pending.popleft()
            if node.graph is None:
                continue
            self._refresh_node(node)
            for name, rule in rules_for(nodes.op(node)) if infer.is_sound(node) else ():
                self._current = name
                if (created := self._settle(name, rule(node, self.context))) is not None:
                    pending.extendleft(reversed(created))
                    break
            else:
                edits = len(self.history)
                for body in nodes.bodies(node) if node.version else ():
                    self._sweep(body, rules_for)
                if edits != len(self.history):
                    self.editor.stale.add(node)
                    self._refresh_node(node)

    def _settle(self, name: str, decision: Decision) -> list[ir.Node] | None:
        if isinstance(decision, Declined):
            self.declined[name][decision.node] = decision.reason
        return self._attempt(name, decision) if isinstance(decision, Selection) else None

    def refresh(self) -> None:
        """Brings inferred shapes up to date with the edits."""
        for node in self.context.model.graph if self.editor.stale else ():
            self._refresh_node(node)

    def _refresh_node(self, node: ir.Node) -> None:
        stale = self.editor.stale
        if not stale:
            return
        inner = [member for body in nodes.bodies(node) for member in nodes.walk(body)]
        if node in stale or not stale.isdisjoint(inner):
            stale.discard(node)
            stale.difference_update(inner)
            if infer.infer_node(node):
                stale.update(reader for value in node.outputs for reader in value.consumers())
