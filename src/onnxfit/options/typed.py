"""Turns the words that a flag was given, each time it was typed, into what its Python keyword takes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from onnxfit.errors import UsageError
from onnxfit.options.rows import Form


def gathered(words: Any, form: Form, flag: str) -> Any:
    match form:
        case Form.LIST:
            return ",".join(words)
        case Form.BY_NAME:
            return _by_name(words, flag)
        case Form.PAIRS:
            return _by_name([pair for word in words for pair in word.split(",")], flag)
        case Form.SETTINGS:
            return _settings(words)
    return words


def _by_name(items: Sequence[str], flag: str) -> dict[str, str]:
    """`NAME=VALUE`, or onnxsim's `NAME:VALUE`. A value alone gets the name ''."""
    result: dict[str, str] = {}
    for item in items:
        name, _, value = item.rpartition("=" if "=" in item else ":")
        if result.setdefault(name.strip(), value) != value:
            raise UsageError(f"{flag} is given twice" + (f" for '{name}'" if name else "; write NAME= before each"))
    return result


def _settings(items: Sequence[str]) -> dict[str, dict[str, str]]:
    settings: dict[str, dict[str, str]] = {}
    for item in items:
        key, equals, value = item.partition("=")
        name, dot, field = key.partition(".")
        if not equals or not dot:
            raise UsageError(f"'{item}' is not an option; write it like fold-dq.types=int32")
        settings.setdefault(name, {})[field] = value
    return settings
