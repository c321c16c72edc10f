"""Marks the optimizers that `--tune` may switch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar


class Tunable:
    """Mix this into an optimizer that is there for speed. `--tune` times the model without it.

    It also tries each of `variants`, which are settings of the optimizer's options. With `on_trial`, it tries
    the optimizer although no target runs it.
    """

    variants: ClassVar[tuple[Mapping[str, object], ...]] = ()
    on_trial: ClassVar[bool] = False
