"""How a changed model stands to the model that it was made from.

Every step of a job returns a relation, and the verifier needs nothing else to check the step. Relations are stored in
the result's metadata, so that `onnxfit verify` can follow them later.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import numpy as np
import onnx_ir as ir

from onnxfit.errors import ModelError, UnverifiableError
from onnxfit.rewrite.editor import Editor
from onnxfit.runtime.base import Feeds, Outputs, RunError, Shapes

METADATA_KEY = "onnxfit.relation"
FORMAT_VERSION = 1

Run: TypeAlias = Callable[[Feeds], Outputs]


class Closeness(enum.Enum):
    EXACT = enum.auto()  # up to the order of float operations
    ROUNDING = enum.auto()  # up to one quantization step


@dataclass(frozen=True)
class ErrorBudget:
    """The relative error that a lossy change may cause. With `needs_data`, it holds on real inputs only."""

    max_error: float
    needs_data: bool = False


Tolerance: TypeAlias = Closeness | ErrorBudget


@dataclass(frozen=True)
class Relation:
    """As it stands, it says that both models take the same inputs and give the same outputs.

    A subclass overrides what differs. One that has a `kind` is stored, so its fields have to be plain JSON values.
    """

    kind: ClassVar[str] = ""
    _kinds: ClassVar[dict[str, type[Relation]]] = {}

    def __init_subclass__(cls) -> None:
        if vars(cls).get("kind"):
            Relation._kinds[cls.kind] = cls

    # What may differ

    @property
    def tolerance(self) -> Tolerance:
        return Closeness.EXACT

    @property
    def changes_inputs(self) -> bool:
        return False

    @property
    def converted(self) -> frozenset[str]:
        """The inputs and outputs that keep their names, and have another layout or type."""
        return frozenset()

    @property
    def is_one_to_one(self) -> bool:
        """Whether a run of one model is one run of the other, in which an inner tensor's name means the same."""
        return True

    @property
    def unchecked(self) -> tuple[str, ...]:
        """What no comparison of the two models can show."""
        return ()

    @property
    def keeps_every_node(self) -> bool:
        """Whether the step only chose among the model's inputs and outputs, or named them, so that none need run."""
        return False

    # The models that are compared

    @property
    def edits_original(self) -> bool:
        """Whether `prepare_original` changes more than declared shapes, so that the user's own file cannot be run."""
        return False

    def prepare_original(self, editor: Editor) -> Relation:
        """Makes a private copy of the old model comparable, as by cutting it. Returns the relation that is left."""
        return self

    def as_on_device(self, new: ir.Model) -> ir.Model:
        """What to run in place of the new model, where the CPU would hide its error."""
        return new

    # Inputs and outputs

    @property
    def draws_for_old(self) -> bool:
        """Whether inputs and outputs are compared in the old model's form, and not in the new one's."""
        return False

    @property
    def telling_shapes(self) -> tuple[Shapes, ...]:
        """Input shapes that a comparison has to include, in the form that inputs are drawn in."""
        return ()

    def old_feeds(self, feeds: Feeds) -> Feeds:
        return feeds

    def new_outputs(self, old: Outputs) -> Outputs:
        """Outputs that are not given are passed over."""
        return old

    def old_name(self, name: str) -> str:
        """Of an input or an output."""
        return name

    def expected(self, run_old: Run, feeds: Feeds) -> Outputs:
        """What `observed` has to give for these feeds."""
        return self.new_outputs(run_old(self.old_feeds(feeds)))

    def observed(self, run_new: Run, feeds: Feeds, expected: Outputs) -> Outputs:
        return run_new(feeds)

    def new_feeds(self, sample: Feeds) -> Feeds | None:
        """A sample for the old model, as the new one takes it. None if it cannot be converted."""
        return None if self.changes_inputs else sample

    def new_shapes(self, shapes: Shapes) -> Shapes:
        """The new model's input shapes for these of the old one. Only dynamic inputs have to be right."""
        return shapes

    def stored(self) -> list[Relation]:
        """What the result's metadata gains."""
        return [self] if self.kind else []


SAME = Relation()


@dataclass(frozen=True)
class Within(Relation):
    """The same interface, and outputs within a tolerance that needs no record."""

    closeness: Tolerance

    @property
    def tolerance(self) -> Tolerance:
        return self.closeness


@dataclass(frozen=True)
class Assuming(Relation):
    """The same interface and outputs, if these assumptions hold."""

    assumptions: tuple[str, ...]

    @property
    def unchecked(self) -> tuple[str, ...]:
        return self.assumptions


def composed(relations: Iterable[Relation]) -> Relation:
    """The relation of the last model to the first."""
    return functools.reduce(_Both, relations, SAME)


@dataclass(frozen=True)
class _Both(Relation):
    first: Relation
    then: Relation

    @property
    def tolerance(self) -> Tolerance:
        both = (self.first.tolerance, self.then.tolerance)
        if budgets := [tolerance for tolerance in both if isinstance(tolerance, ErrorBudget)]:
            return ErrorBudget(sum(b.max_error for b in budgets), any(b.needs_data for b in budgets))
        return Closeness.ROUNDING if Closeness.ROUNDING in both else Closeness.EXACT

    @property
    def changes_inputs(self) -> bool:
        return self.first.changes_inputs or self.then.changes_inputs

    @property
    def converted(self) -> frozenset[str]:
        return self.first.converted | self.then.converted

    @property
    def is_one_to_one(self) -> bool:
        return self.first.is_one_to_one and self.then.is_one_to_one

    @property
    def unchecked(self) -> tuple[str, ...]:
        return (*self.first.unchecked, *self.then.unchecked)

    @property
    def edits_original(self) -> bool:
        return self.first.edits_original or self.then.edits_original

    def prepare_original(self, editor: Editor) -> Relation:
        first = self.first.prepare_original(editor)
        then = self.then
        is_hidden = first.changes_inputs and then.edits_original
        if is_hidden or (first.draws_for_old and then.changes_inputs):
            raise UnverifiableError("two changes to the inputs cannot be followed together; verify each by itself")
        if first.changes_inputs and then.draws_for_old:
            return _ThroughBoth(first, then)
        return _Both(first, then if first.changes_inputs else then.prepare_original(editor))

    def as_on_device(self, new: ir.Model) -> ir.Model:
        return self.first.as_on_device(self.then.as_on_device(new))

    @property
    def draws_for_old(self) -> bool:
        return self.first.draws_for_old or self.then.draws_for_old

    @property
    def telling_shapes(self) -> tuple[Shapes, ...]:
        return (*self.first.telling_shapes, *self.then.telling_shapes)

    def old_feeds(self, feeds: Feeds) -> Feeds:
        return self.first.old_feeds(self.then.old_feeds(feeds))

    def new_outputs(self, old: Outputs) -> Outputs:
        return self.then.new_outputs(self.first.new_outputs(old))

    def old_name(self, name: str) -> str:
        return self.first.old_name(self.then.old_name(name))

    def expected(self, run_old: Run, feeds: Feeds) -> Outputs:
        return self.then.expected(functools.partial(self.first.expected, run_old), feeds)

    def observed(self, run_new: Run, feeds: Feeds, expected: Outputs) -> Outputs:
        return self.first.observed(lambda given: self.then.observed(run_new, given, expected), feeds, expected)

    def new_feeds(self, sample: Feeds) -> Feeds | None:
        between = self.first.new_feeds(sample)
        return None if between is None else self.then.new_feeds(between)

    def new_shapes(self, shapes: Shapes) -> Shapes:
        return self.then.new_shapes(self.first.new_shapes(shapes))

    def stored(self) -> list[Relation]:
        return [*self.first.stored(), *self.then.stored()]


@dataclass(frozen=True)
class _ThroughBoth(_Both):
    """`then` needs inputs for the model between the two. They are made from those of the first model."""

    @property
    def telling_shapes(self) -> tuple[Shapes, ...]:
        blanks = ({name: np.zeros(shape) for name, shape in shapes.items()} for shapes in self.then.telling_shapes)
        return tuple({name: array.shape for name, array in self.first.old_feeds(feeds).items()} for feeds in blanks)

    def expected(self, run_old: Run, feeds: Feeds) -> Outputs:
        return super().expected(run_old, self._between(feeds))

    def observed(self, run_new: Run, feeds: Feeds, expected: Outputs) -> Outputs:
        return super().observed(run_new, self._between(feeds), expected)

    def _between(self, feeds: Feeds) -> Feeds:
        if (converted := self.first.new_feeds(feeds)) is None:
            raise RunError("an earlier change gave its inputs a form that these cannot be converted to")
        return converted


def record(relations: Iterable[Relation]) -> dict[str, str]:
    """The metadata for a model that these changes made, in this order."""
    steps = [{"kind": relation.kind, **dataclasses.asdict(relation)} for relation in relations]
    return {METADATA_KEY: json.dumps({"format_version": FORMAT_VERSION, "steps": steps})}


def recorded(metadata: Mapping[str, str]) -> list[Relation] | None:
    """None for a model without a record."""
    if (text := metadata.get(METADATA_KEY)) is None:
        return None
    try:
        return [Relation._kinds[step.pop("kind")](**frozen(step)) for step in json.loads(text)["steps"]]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ModelError(
            f"the model's metadata entry '{METADATA_KEY}' is damaged, or from a newer onnxfit; remove it, or upgrade"
        ) from error


def frozen(loaded: Any) -> Any:
    """A value from JSON, with tuples for its lists."""
    if isinstance(loaded, Mapping):
        return {key: frozen(item) for key, item in loaded.items()}
    return tuple(map(frozen, loaded)) if isinstance(loaded, list) else loaded
