"""The built-in passes and targets, as reports."""

from __future__ import annotations

import dataclasses

from onnxfit.registry import Registry
from onnxfit.report import PassEntry, PassList, TargetEntry, TargetList
from onnxfit.targets.loading import BUILT_IN, load_target


def passes() -> PassList:
    asked = {name: [request.name for request in load_target(name).optimizers] for name in BUILT_IN}
    return PassList(
        [
            PassEntry(
                kind.name,
                kind.description(),
                kind.exactness.value,
                kind.default,
                [target for target, names in asked.items() if kind.name in names],
                [entry.name for entry in dataclasses.fields(kind)],
            )
            for kind in Registry().classes()
        ]
    )


def targets() -> TargetList:
    return TargetList(
        [
            TargetEntry(t.name, t.description, t.checked, t.source, t.layout, t.loops, [r.name for r in t.optimizers])
            for t in map(load_target, BUILT_IN)
        ]
    )
