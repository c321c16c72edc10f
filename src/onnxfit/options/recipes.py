"""Reads a recipe: a TOML file that lists the models of a build, each with the options of `optimize`."""

from __future__ import annotations

import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from onnxfit import files, options
from onnxfit.errors import UsageError, unknown_name
from onnxfit.options import typed
from onnxfit.options.rows import Form, Row, flag_of

FORMAT_VERSION = 1

_MAX_BYTES = 1 << 20
_FILES = ("input", "output", "report")
_SHARES = ("max_error", "max_extra_work")

_Check: TypeAlias = Callable[[options.Options], object]


@dataclass(frozen=True)
class Entry:
    """`name` is the output as the recipe spells it. `keywords` are for `optimize`."""

    name: str
    input: Path
    output: Path
    report: Path | None
    keywords: Mapping[str, Any]


def read(path: Path, check: _Check) -> list[Entry]:
    """Checks every key and value, so that nothing is built from a faulty recipe. `check` sees each model's options."""
    try:
        table = _by_key(_load(path), ("format_version", "defaults", "models"))
        if str(version := table.get("format_version", "missing")).strip() != str(FORMAT_VERSION):
            raise UsageError(f"format_version is {version}; this onnxfit reads 'format_version = {FORMAT_VERSION}'")
        models = table.get("models")
        if not isinstance(models, list) or not models:
            raise UsageError("it lists no model; start each with a line [[models]], with two brackets on each side")
        defaults = _settings(table.get("defaults", {}), "[defaults]")
        entries = [_entry(model, defaults, f"model {n}", path.parent, check) for n, model in enumerate(models, 1)]
        _check_outputs(entries, path)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    return entries


def _load(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise UsageError("a recipe is at most 1 MiB; is this the right file?")
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(f"cannot read the recipe: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise UsageError("it is not UTF-8 text; save it in that encoding") from error
    except tomllib.TOMLDecodeError as error:
        raise UsageError(
            f'it is not TOML: {error}. Text goes in straight quotes, with / in paths: "in/a.onnx"'
        ) from error


def _by_key(table: Any, known: tuple[str, ...]) -> dict[str, Any]:
    """A key may be spelled as the flag is, and in any case."""
    if not isinstance(table, dict):
        raise UsageError("it has to be a table of keys and values")
    found: dict[str, Any] = {}
    for spelled, value in table.items():
        if (key := spelled.strip().lower().lstrip("-").replace("-", "_").replace(" ", "_")) not in known:
            raise unknown_name("key", spelled, known)
        if key in found:
            raise UsageError(f"'{key}' is given twice")
        found[key] = value
    return found


def _settings(table: Any, where: str) -> dict[str, Any]:
    rows = options.rows("optimize")
    by_flag = {flag_of(name, row).lstrip("-").replace("-", "_"): name for name, row in rows.items()}
    settings = {}
    try:
        for key, value in _by_key(table, (*_FILES, *rows, *by_flag)).items():
            name = by_flag.get(key, key)
            if name in _FILES:
                settings[name] = value
            elif name != key and rows[name].form is Form.NO_SWITCH:
                settings[name] = not options.parsed(name, rows[name], value)
            else:
                settings[name] = _as_keyword(name, rows[name], value)
    except UsageError as error:
        raise UsageError(f"{where}: {error}") from None
    return settings


def _as_keyword(name: str, row: Row, value: Any) -> Any:
    """Text is read as the flag's would be, and a list of texts as the flag repeated."""
    if name in _SHARES and isinstance(value, int | float) and value >= 1:
        raise UsageError(f'{name} = {value} is a share, so it means {value:.0%}; for {value}% write "{value}%"')
    if isinstance(value, bool) and row.form not in (Form.SWITCH, Form.NO_SWITCH):
        raise UsageError(f"{name} takes {row.metavar}, not true or false")
    words = [value] if isinstance(value, str) else value
    if row.form is Form.SINGLE or not isinstance(words, list) or not all(isinstance(word, str) for word in words):
        return value
    return value if row.form in (Form.SWITCH, Form.NO_SWITCH) else typed.gathered(words, row.form, name)


def _entry(table: Any, defaults: Mapping[str, Any], where: str, folder: Path, check: _Check) -> Entry:
    keywords = {**defaults, **_settings(table, where)}
    named = {key: keywords.pop(key) for key in _FILES if key in keywords}
    try:
        for key in ("input", "output"):
            if key not in named:
                raise UsageError(f'it has no {key}; add a line such as {key} = "model.onnx"')
        paths = {key: _path(key, value, folder) for key, value in named.items()}
        if "data" in keywords:
            keywords["data"] = _path("data", keywords["data"], folder)
        if _is_profile(keywords.get("target")):
            keywords["target"] = _path("target", keywords["target"], folder)
        if "report" in paths:
            files.check_is_page(paths["report"])
        check(options.parse("optimize", keywords))
    except UsageError as error:
        raise UsageError(f"{where}: {error}") from None
    return Entry(named["output"].strip(), paths["input"], paths["output"], paths.get("report"), keywords)


def _is_profile(target: Any) -> bool:
    """Whether it is a file's path, and not the name of a built-in target."""
    return isinstance(target, str) and any(mark in target.rstrip(". ") for mark in "./\\")


def _path(key: str, value: Any, folder: Path) -> Path:
    """A recipe is shared between systems, so a backslash parts folders on all of them."""
    if not isinstance(value, str) or not value.strip() or not value.isprintable():
        raise UsageError(f"{key} has to be a path in quotes, with / between its folders, not {value!r}")
    return folder / Path(value.strip().replace("\\", "/")).expanduser()


def _check_outputs(entries: list[Entry], recipe: Path) -> None:
    """A model may start from an earlier one's output. None may replace what the next build starts from."""
    taken = {recipe: "the recipe"}
    for number, entry in enumerate(entries, 1):
        taken.setdefault(entry.input, f"the input of model {number}")
        for kind, path in (("output", entry.output), ("report", entry.report)):
            if path is None:
                continue
            if (role := next((role for other, role in taken.items() if files.is_same(path, other)), None)) is not None:
                raise UsageError(f"model {number}: its {kind}, {path.name}, is also {role}")
            taken[path] = f"the {kind} of model {number}"
