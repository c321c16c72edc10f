"""What a caller has to know about a streamed model. It is stored in the model's metadata."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass

from onnxfit.errors import ModelError
from onnxfit.streaming.lengths import Length

METADATA_KEY = "onnxfit.stream"
FORMAT_VERSION = 1
CHUNK_FRAMES = "chunk_frames"
STATE = "state_"
NEXT = "next_"


@dataclass(frozen=True)
class Port:
    """A streamed input or output, which has `frames` in each call, and `length` for the whole signal."""

    axis: int
    frames: int
    delay: int
    length: Length


@dataclass(frozen=True)
class Protocol:
    """`chunk_frames` and all lengths count the frames of the first input. A signal has at least `shortest`."""

    inputs: Mapping[str, Port]
    outputs: Mapping[str, Port]
    shortest: int

    def dumped(self) -> str:
        return json.dumps({"format_version": FORMAT_VERSION, **dataclasses.asdict(self)})

    @staticmethod
    def loaded(text: str) -> Protocol:
        try:
            record = json.loads(text)
            if record["format_version"] != FORMAT_VERSION:
                raise ValueError
            inputs, outputs = (
                {
                    name: Port(
                        p["axis"], p["frames"], p["delay"], Length(p["length"]["growth"], tuple(p["length"]["offsets"]))
                    )
                    for name, p in record[side].items()
                }
                for side in ("inputs", "outputs")
            )
            return Protocol(inputs, outputs, record["shortest"])
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ModelError(
                f"the model's metadata entry '{METADATA_KEY}' is damaged, or from a newer onnxfit; stream it again"
            ) from error
