"""Runs optimizers to a fixed point and keeps the record of what each did."""

from __future__ import annotations

import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Sequence

import onnx_ir as ir

from onnxfit.graph import nodes
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.optimizer import (
    ANY_OP,
    Context,
    Decision,
    Declined,
    NodeOptimizer,
    Optimizer,
    Rule,
    Selection,
    Stage,
)
from onnxfit.shapes import infer

_MAX_ROUNDS = 50
_MAX_REWRITES_PER_NODE = 200


class PassError(Exception):
    """An optimizer raised, or would not settle. The model is half edited and has to be dropped."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(f"{name}: {reason}")
        self.name, self.reason = name, reason


class EditLimitError(Exception):
    """A replay has made as many edits as it was asked to."""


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
        self._runaway = _MAX_REWRITES_PER_NODE * (10 + sum(1 for _ in nodes.walk(context.model.graph)))

    def run(self, optimizers: Sequence[Optimizer], through: Stage = Stage.FUSION) -> None:
        """Settles each stage before the next runs, and starts over when a later one changes anything."""
        stages = [self._steps([o for o in optimizers if o.stage is stage]) for stage in Stage if stage <= through]
        settled_at = {step: -1 for steps in stages for step in steps}
        try:
            for _ in range(_MAX_ROUNDS * len(stages)):
                due = next(
                    (steps for steps in stages if any(settled_at[s] != len(self.history) for s in steps)),
                    None,
                )
                if due is None:
                    return
                for step in due:
                    if settled_at[step] != len(self.history):
                        settled_at[step] = len(self.history)
                        step()
        except (MemoryError, OSError, PassError, EditLimitError):
            raise
        except Exception as error:
            raise PassError(self._current, f"it raised {type(error).__name__}: {error}") from error
        raise PassError(self.history[-1], "it kept changing the model")

    def apply(self, name: str, selection: Selection) -> list[ir.Node]:
        if len(self.history) == self._edit_limit:
            raise EditLimitError
        self._current = name
        selection.apply(self.editor)
        self.history.append(name)
        if len(self.history) > self._runaway:
            raise PassError(name, "it kept changing the model")
        return self.editor.finish()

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
            self._progress(optimizer.stage.name.lower())
            self.refresh()
            self.declined.pop(optimizer.name, None)
            self._current = optimizer.name
            for decision in optimizer.select(self.context.model.graph, self.context):
                self._settle(optimizer.name, decision)

        return step

    def _sweep_step(self, optimizers: Sequence[NodeOptimizer]) -> Callable[[], None]:
        tables = [(optimizer.name, optimizer.rules()) for optimizer in optimizers]
        by_op: dict[str, list[tuple[str, Rule]]] = {}

        def rules_for(op: str) -> list[tuple[str, Rule]]:
            if op not in by_op:
                by_op[op] = [(name, rule) for name, t in tables if (rule := t.get(op) or t.get(ANY_OP))]
            return by_op[op]

        def step() -> None:
            self._progress(optimizers[0].stage.name.lower())
            for optimizer in optimizers:
                self.declined.pop(optimizer.name, None)
            self._sweep(self.context.model.graph, rules_for)

        return step

    def _sweep(self, graph: ir.Graph, rules_for: Callable[[str], list[tuple[str, Rule]]]) -> None:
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
        return self.apply(name, decision) if isinstance(decision, Selection) else None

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
