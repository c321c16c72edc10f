"""Checks the user's samples, and holds some of them back."""

from __future__ import annotations

import hashlib
from typing import NamedTuple

import numpy as np

from onnxfit.errors import UsageError
from onnxfit.samples import Samples

FEWEST = 8
# More would take longer, and tell little more.
_MOST = 128
_HELD_BACK_SHARE = 4


class Split(NamedTuple):
    """Nothing is calibrated or searched on the samples that are `held_back`."""

    seen: Samples
    held_back: Samples


def split(samples: Samples) -> Split:
    """At random, since files often come in an order. A sample that is there twice counts once."""
    distinct: dict[bytes, int] = {}
    for index in np.random.default_rng(0).permutation(len(samples)).tolist():
        digest = hashlib.sha256()
        for name, array in samples[index].items():
            if array.dtype.kind == "f" and not (array < np.inf).all():
                raise UsageError(
                    f"sample {index + 1} of --data holds NaN or infinity in input '{name}'; repair or remove it"
                )
            digest.update(array.astype(str).tobytes() if array.dtype == object else array.tobytes())
        distinct.setdefault(digest.digest(), index)
        if len(distinct) == _MOST:
            break
    if len(distinct) < FEWEST:
        raise UsageError(
            f"quantizing needs at least {FEWEST} different samples, and --data has {len(distinct)}; "
            "supply 32 or more, as varied as the inputs that the model will see"
        )
    indices = list(distinct.values())
    held_back = len(indices) // _HELD_BACK_SHARE
    return Split(samples.subset(indices[held_back:]), samples.subset(indices[:held_back]))
