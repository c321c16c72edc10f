"""Divides the layers into groups, and measures the error that each group causes by itself."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from onnxfit.graph.tensors import Array
from onnxfit.quantization import forms
from onnxfit.quantization.forms import Form, Plan
from onnxfit.quantization.units import Unit

Group: TypeAlias = tuple[Unit, ...]
Ladders: TypeAlias = Mapping[Unit, Sequence[Form]]

_FIRST_RUNS = 8
_MOST_ROLES = 12
_HOPELESS = 1e6  # stands for an infinite error, so that sums and differences stay numbers


def plan_for(groups: Sequence[Group], rungs: Sequence[int], ladders: Ladders) -> dict[ir.Node, Form]:
    """A layer whose own ladder is shorter than its group's stays on its last form, until the group is float."""
    return {
        unit.node: ladders[unit][min(rung, len(ladders[unit]) - 1)]
        for group, rung in zip(groups, rungs)
        if rung < height(group, ladders)
        for unit in group
    }


def height(group: Group, ladders: Ladders) -> int:
    return max(len(ladders[unit]) for unit in group)


def measured(
    ladders: Ladders, work: Callable[[Unit], float], errors: Callable[[Plan], Array], trials: int
) -> dict[Group, Array]:
    """For each group, the squared error of each part of the outputs: a row for each form, and zeros for float.

    The group with the most error is halved until `trials` runs are spent. The fastest form is measured group by group,
    and so is uint16, whose error comes from the weights and lies elsewhere. Each other form is measured for all layers
    at once, and its error is shared out in the proportions of the form before it.
    """

    def squares(groups: Sequence[Group], rung: int) -> Array:
        return np.square(np.minimum(errors(plan_for(groups, [rung] * len(groups), ladders)), _HOPELESS))

    first = [(unit,) for unit in ladders] if len(ladders) <= trials else _first_groups(ladders, work)
    fastest = {group: squares([group], 0) for group in first}
    for _ in range((trials - len(fastest)) // 2):
        if (worst := max((g for g in fastest if len(g) > 1), key=lambda g: fastest[g].max(), default=None)) is None:
            break
        del fastest[worst]
        fastest.update({half: squares([half], 0) for half in (worst[: len(worst) // 2], worst[len(worst) // 2 :])})
    rows = {group: [found] for group, found in fastest.items()}
    for rung in range(1, max(map(len, ladders.values()), default=0)):
        climbing = [group for group in fastest if height(group, ladders) > rung]
        if any(Form.UINT16 in ladder[rung : rung + 1] for ladder in ladders.values()):
            found = [squares([group], rung) for group in climbing]
        else:
            shares = squares(climbing, rung) / np.maximum(sum(rows[group][-1] for group in climbing), 1e-30)
            found = [rows[group][-1] * shares for group in climbing]
        for group, row in zip(climbing, found):
            rows[group].append(np.minimum(row, rows[group][-1]))
    return {group: np.stack([*found, np.zeros_like(found[0])]) for group, found in rows.items()}


def _first_groups(ladders: Ladders, work: Callable[[Unit], float]) -> list[Group]:
    """Static layers pay only in unbroken runs. The others go by their role in a block, which their errors follow."""
    static = [unit for unit, ladder in ladders.items() if ladder[0] in forms.STATIC]
    roles: defaultdict[object, list[Unit]] = defaultdict(list)
    others = [unit for unit, ladder in ladders.items() if ladder[0] not in forms.STATIC]
    readers = Counter(unit.inputs[0] for unit in others)
    places: Counter[ir.Value] = Counter()
    for unit in others:
        x = unit.inputs[0]
        roles[None if unit.layer is None else (unit.layer.shape, places[x], readers[x])].append(unit)
        places[x] += 1
    by_role = list(map(tuple, roles.values())) if len(roles) <= _MOST_ROLES else _runs(others, work)
    return [*_runs(static, work), *by_role]


def _runs(members: Sequence[Unit], work: Callable[[Unit], float]) -> list[Group]:
    """Neighbours, with about equal work in each run."""
    ends = list(itertools.accumulate(map(work, members)))
    places = {
        unit: int(_FIRST_RUNS * (end - work(unit) / 2) / max(ends[-1], 1e-30)) for unit, end in zip(members, ends)
    }
    return [tuple(run) for _, run in itertools.groupby(members, places.__getitem__)]
