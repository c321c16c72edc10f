"""Runs a model that `--stream` wrote."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike

from onnxfit.api.results import Result
from onnxfit.errors import ModelError, UnmetError, UsageError, unknown_name
from onnxfit.graph.tensors import Array
from onnxfit.runtime.base import Feeds, Outputs, RunError
from onnxfit.streaming import protocol
from onnxfit.streaming.player import Player


class Stream:
    """Takes a signal in pieces of any length, and returns the frames that the original gives for the whole of it.

    `model` is a path, a ModelProto, the result of `optimize`, or an `onnxruntime.InferenceSession` of your own.
    """

    def __init__(self, model: str | os.PathLike[str] | onnx.ModelProto | Result | Any) -> None:
        self._session = _session(model)
        if (text := self._session.get_modelmeta().custom_metadata_map.get(protocol.METADATA_KEY)) is None:
            raise UsageError("the model is not a streamed one; make it with 'onnxfit optimize --stream'")
        self._protocol = protocol.Protocol.loaded(text)
        every = {given.name: given for given in self._session.get_inputs() if given.name != protocol.CHUNK_FRAMES}
        self._zeros = {
            name: np.zeros(x.shape, _dtype(x)) for name, x in every.items() if name.startswith(protocol.STATE)
        }
        self._inputs = {name: given for name, given in every.items() if name not in self._zeros}
        self._outputs = {result.name: result for result in self._session.get_outputs()}
        self._fixed: dict[str, Array] = {}
        self.reset()

    def push(self, piece: ArrayLike | Mapping[str, ArrayLike]) -> dict[str, Array]:
        """Takes the next frames, as an array or by input name. Returns the new frames of each output, perhaps none.

        An input that is not streamed is given with the first piece, and holds until it is given again.
        """
        named = piece if isinstance(piece, Mapping) else {next(iter(self._protocol.inputs)): piece}
        pieces = {name: self._checked(name, given) for name, given in named.items()}
        self._fixed |= {name: array for name, array in pieces.items() if name not in self._protocol.inputs}
        if missing := self._inputs.keys() - self._protocol.inputs.keys() - self._fixed.keys():
            raise UsageError(f"input '{min(missing)}' is not streamed, so give it with the first piece")
        return self._completed(self._player.push(self._fixed | pieces))

    def finish(self) -> dict[str, Array]:
        """Ends the signal, and returns the frames that were still to come. The next piece starts a new signal."""
        try:
            return self._completed(self._player.finish())
        finally:
            self.reset()

    def reset(self) -> None:
        """Drops the signal so far."""
        self._player = Player(self._protocol, self._run, self._zeros)

    def _checked(self, name: str, given: ArrayLike) -> Array:
        """A copy, since audio callbacks use their buffers again."""
        if name not in self._inputs:
            raise unknown_name("input", name, self._inputs)
        array = np.asarray(given)
        port = self._protocol.inputs.get(name)
        shape = ["any" if port and axis == port.axis else n for axis, n in enumerate(self._inputs[name].shape)]
        if array.ndim != len(shape) or any(wanted not in ("any", n) for wanted, n in zip(shape, array.shape)):
            raise UsageError(f"input '{name}' has shape [{', '.join(map(str, shape))}], not {list(array.shape)}")
        kind = _dtype(self._inputs[name])
        if array.dtype.kind != kind.kind:
            raise UsageError(f"input '{name}' has type {kind}, not {array.dtype}")
        return array.astype(kind)

    def _run(self, feeds: Feeds) -> Outputs:
        from onnxfit.runtime import session

        try:
            with session.translated_errors():
                return dict(zip(self._outputs, self._session.run(list(self._outputs), feeds)))
        except RunError as error:
            raise UnmetError(f"the streamed model failed: {error}") from error

    def _completed(self, results: Outputs) -> Outputs:
        """An output without new frames is empty."""
        for name, port in self._protocol.outputs.items():
            if name not in results:
                shape = [n * (axis != port.axis) for axis, n in enumerate(self._outputs[name].shape)]
                results[name] = np.zeros(shape, _dtype(self._outputs[name]))
        return results


def _session(model: Any) -> Any:
    from onnxfit.runtime import session  # onnxruntime is slow to import

    model = model.model if isinstance(model, Result) else model
    if not isinstance(model, str | os.PathLike | onnx.ModelProto):
        return model
    try:
        return session.stock(model.SerializeToString() if isinstance(model, onnx.ModelProto) else Path(model))
    except RunError as error:
        raise ModelError(f"ONNX Runtime cannot load the model: {error}") from error


def _dtype(tensor: Any) -> np.dtype[Any]:
    element = tensor.type.removeprefix("tensor(").removesuffix(")").upper()
    return onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.DataType.Value(element))
