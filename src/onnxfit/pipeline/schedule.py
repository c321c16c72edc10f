"""Chooses which optimizers run."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from onnxfit.errors import UsageError
from onnxfit.registry import Registry
from onnxfit.rewrite.optimizer import Exactness, Optimizer
from onnxfit.targets.scoping import Scoped
from onnxfit.targets.target import Filter, Target


def choose(
    registry: Registry,
    target: Target,
    only: Iterable[str] | None = None,
    skip: Iterable[str] = (),
    enable: Iterable[str] = (),
    options: Mapping[str, Mapping[str, Any]] | None = None,
) -> list[Optimizer]:
    """The exact defaults and what the target asks for, changed by the user's lists."""
    kinds = {kind.name: kind for kind in registry.classes()}
    try:
        requests = {registry.resolve(request.name): request for request in target.optimizers}
        for name in requests:
            registry.get(name, requests[name].options)
    except UsageError as error:
        raise UsageError(f"target {target.name}: optimizers: {error}") from error
    named = set(map(registry.resolve, (*(only or ()), *enable)))
    skipped = set(map(registry.resolve, skip))
    settings = {registry.resolve(name): values for name, values in (options or {}).items()}
    if both := sorted(named & skipped):
        raise UsageError(f"pass '{both[0]}' is both asked for and skipped")
    implied = {name for name, kind in kinds.items() if kind.default and kind.exactness is Exactness.EXACT}
    chosen = (named if only is not None else named | implied | requests.keys()) - skipped
    for first, second in sorted((name, other) for name in chosen for other in kinds[name].conflicts):
        if {first, second} <= chosen:  # they undo each other, so the one that the user named wins
            if (first in named) == (second in named):
                raise UsageError(f"passes '{first}' and '{second}' undo each other; skip one of them")
            chosen.remove(second if first in named else first)
    optimizers = []
    for name in kinds:
        request = requests.get(name)
        if name in chosen or name in settings:  # options are checked even for a pass that does not run
            optimizer = registry.get(name, {**(request.options if request else {}), **settings.get(name, {})})
            if request is not None and (request.partitions_only or request.filter != Filter()):
                optimizer = Scoped(optimizer, request, target)
            if name in chosen:
                optimizers.append(optimizer)
    return optimizers
