"""Returns the logits of the last position alone, which is all that generating text needs."""

from __future__ import annotations

from dataclasses import dataclass

from onnxfit.pipeline.request import Request
from onnxfit.pipeline.steps.base import State, Step
from onnxfit.relations import Relation
from onnxfit.rewrite.editor import Editor
from onnxfit.runtime.base import Outputs
from onnxfit.transformers import last_token


@dataclass(frozen=True)
class LastPosition(Relation):
    kind = "last-token"

    output: str

    @property
    def converted(self) -> frozenset[str]:
        return frozenset({self.output})

    def new_outputs(self, old: Outputs) -> Outputs:
        return {name: result[:, -1:] if name == self.output else result for name, result in old.items()}


@dataclass(frozen=True)
class LastToken(Step):
    # The passes are what saves the work, and a large model is then run only once.
    is_checked_alone = False

    @staticmethod
    def of(request: Request) -> LastToken | None:
        return LastToken() if request.options.last_token else None

    def apply(self, state: State) -> Relation | None:
        if (name := last_token.keep_last(Editor(state.model))) is None:
            return None
        state.record("last token", f"output '{name}' has the last position alone")
        return LastPosition(name)
