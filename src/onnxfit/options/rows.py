"""One row of the table of options."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import MISSING, dataclass, field
from typing import Any


class Form(enum.Enum):
    """How the option is written on the command line."""

    SINGLE = enum.auto()
    SWITCH = enum.auto()  # a flag alone turns it on
    NO_SWITCH = enum.auto()  # --no-NAME turns it off
    LIST = enum.auto()  # with commas, or repeated
    BY_NAME = enum.auto()  # [NAME=]VALUE, repeated
    PAIRS = enum.auto()  # NAME=VALUE, with commas or repeated
    SETTINGS = enum.auto()  # PASS.KEY=VALUE, repeated


@dataclass(frozen=True)
class Row:
    """`parse` takes any form that a user may write. Of the options in `needs`, one has to be given too."""

    parse: Callable[[Any], Any]
    metavar: str
    summary: str
    group: str = ""
    form: Form = Form.SINGLE
    commands: tuple[str, ...] = ("optimize",)
    needs: tuple[str, ...] = ()
    is_required: bool = False
    flag: str = ""


def option(
    parse: Callable[[Any], Any], metavar: str, summary: str, group: str = "", *, default: Any = MISSING, **more: Any
) -> Any:
    """A field of `Options`. Unless a default is given, it is None, or empty for an option that may be repeated."""
    row = Row(parse, metavar, summary, group, **more)
    if row.form in (Form.BY_NAME, Form.PAIRS, Form.SETTINGS):
        return field(default_factory=dict, metadata={"row": row})
    empty = () if row.form is Form.LIST else None
    return field(default=empty if default is MISSING else default, metadata={"row": row})


def switch(summary: str, group: str = "", *, default: bool = False, **more: Any) -> Any:
    form = Form.NO_SWITCH if default else Form.SWITCH
    return option(_truth, "true or false", summary, group, default=default, form=form, **more)


def _truth(given: Any) -> bool:
    return {"true": True, "false": False}[given.strip().lower()] if isinstance(given, str) else bool(given)


def flag_of(keyword: str, row: Row) -> str:
    return row.flag or f"--{'no-' * (row.form is Form.NO_SWITCH)}{keyword.replace('_', '-')}"
