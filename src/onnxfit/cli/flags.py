"""Makes a command's flags from the table of options, and turns what was typed into keywords."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import Any, TypeAlias

from onnxfit import options
from onnxfit.options import typed
from onnxfit.options.rows import Form, flag_of

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"


def command(
    commands: Commands, name: str, summary: str, run: Callable[[argparse.Namespace], int]
) -> argparse.ArgumentParser:
    # Without abbreviations, a new flag can never break a script that works today.
    parser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
    parser.add_argument("--json", action="store_true", help="print the report as one JSON object")
    parser.set_defaults(handler=run, command=name)
    rows = options.rows(name)
    groups = {
        title: parser.add_argument_group(title) for title in dict.fromkeys(r.group for r in rows.values()) if title
    }
    for keyword, row in rows.items():
        how: dict[str, Any] = {"metavar": row.metavar, "action": "store" if row.form is Form.SINGLE else "append"}
        if row.form in (Form.SWITCH, Form.NO_SWITCH):
            how = {"action": "store_const", "const": row.form is Form.SWITCH}
        groups.get(row.group, parser).add_argument(
            flag_of(keyword, row), dest=keyword, help=row.summary.replace("%", "%%"), required=row.is_required, **how
        )
    return parser


def keywords(arguments: argparse.Namespace) -> dict[str, Any]:
    """The options that were typed, as the Python API takes them."""
    given = ((keyword, row, getattr(arguments, keyword)) for keyword, row in options.rows(arguments.command).items())
    return {
        name: typed.gathered(words, row.form, flag_of(name, row)) for name, row, words in given if words is not None
    }
