"""The errors that onnxfit raises on purpose. Each message is complete enough to show to a user."""

from __future__ import annotations

import difflib
from collections.abc import Iterable

_LEAST_LIKENESS = 0.5
_CHOICES_LISTED = 12


class OnnxfitError(Exception):
    """Base of every error below."""


class UsageError(OnnxfitError):
    """An option, a target profile or a data file is wrong."""


class ModelError(OnnxfitError):
    """The model cannot be read, or is past a stated limit."""


class UnmetError(OnnxfitError):
    """The request is well formed but cannot be met, such as a budget out of reach."""


class UnverifiableError(Exception):
    """Two models cannot be compared here. It never reaches a caller: it becomes the status `unverified`."""


def unknown_name(kind: str, name: str, known: Iterable[str]) -> UsageError:
    """An error that suggests the nearest right spelling, or else lists a few."""
    choices = {choice.lower(): choice for choice in known}
    if nearest := difflib.get_close_matches(name.lower(), choices, n=1, cutoff=_LEAST_LIKENESS):
        return UsageError(f"unknown {kind} '{name}'; did you mean '{choices[nearest[0]]}'?")
    listed = ", ".join(list(choices.values())[:_CHOICES_LISTED]) + (", ..." if len(choices) > _CHOICES_LISTED else "")
    return UsageError(f"unknown {kind} '{name}'; " + (f"choose from {listed}" if listed else "there are none"))
