"""Reads and writes a large model in one file without holding its weights in memory.

Protobuf reads and writes only whole messages, at several times their size. So the two outer levels of the file, the
model and its graph, are walked field by field here. Large weights wait in a temporary file that has no name.
"""

from __future__ import annotations

import io
import tempfile
import weakref
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

LARGE_BYTES = 1 << 18

_VARINT, _FIXED_64, _DELIMITED, _FIXED_32 = 0, 1, 2, 5
_GRAPH = onnx.ModelProto.GRAPH_FIELD_NUMBER << 3 | _DELIMITED
_INITIALIZER = onnx.GraphProto.INITIALIZER_FIELD_NUMBER << 3 | _DELIMITED
_RAW_DATA = onnx.TensorProto.RAW_DATA_FIELD_NUMBER << 3 | _DELIMITED
_ALIGNMENT = 64
# Those that NumPy holds just as the file does.
_PLAIN_TYPES = {
    ir.DataType[name] for name in ("FLOAT", "FLOAT16", "BFLOAT16", "DOUBLE", "INT8", "UINT8", "INT32", "INT64")
}


class Spill:
    """A private copy, so the model's own file may be replaced or deleted. It goes with the last of its weights."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile(prefix="onnxfit-")  # noqa: SIM115
        weakref.finalize(self, self.file.close)

    def add(self, data: bytes) -> int:
        """Returns the offset."""
        self.file.write(bytes(-self.file.tell() % _ALIGNMENT))
        offset = self.file.tell()
        self.file.write(data)
        self.file.flush()
        return offset


class SpilledWeight(ir.LazyTensor):
    """It takes memory only while an array of it is in use, and is saved inside the model, where it came from."""

    def __init__(self, spill: Spill, offset: int, dtype: ir.DataType, shape: Sequence[int]) -> None:
        self.spill = spill
        self.offset = offset

        def mapped() -> ir.TensorProtocol:
            return ir.Tensor(np.asarray(np.memmap(spill.file, dtype.numpy(), "r", offset, tuple(shape))), dtype)

        super().__init__(mapped, dtype, ir.Shape(shape))


def read(file: BinaryIO) -> tuple[onnx.ModelProto, dict[str, SpilledWeight]]:
    """The model, in which the large initializers have no data, and those by name. Raises DecodeError."""
    proto = onnx.ModelProto()
    spill = Spill()
    spilled = {}
    for outer in _fields(file, 0, file.seek(0, io.SEEK_END)):
        if outer.tag != _GRAPH:
            proto.MergeFromString(_span(file, outer.start, outer.end))
            continue
        proto.graph.SetInParent()
        for field in _fields(file, outer.content, outer.end):
            if field.tag != _INITIALIZER or field.end - field.content < LARGE_BYTES:
                proto.graph.MergeFromString(_span(file, field.start, field.end))
                continue
            tensor = onnx.TensorProto.FromString(_span(file, field.content, field.end))
            if (weight := _spilled(tensor, spill)) is not None:
                spilled[tensor.name] = weight
                tensor.ClearField("raw_data")
            proto.graph.initializer.add().CopyFrom(tensor)
    return proto, spilled


def _spilled(tensor: onnx.TensorProto, spill: Spill) -> SpilledWeight | None:
    if tensor.data_type not in _PLAIN_TYPES or tensor.external_data or min(tensor.dims, default=0) < 1:
        return None
    data = tensor.raw_data
    dtype = ir.DataType(tensor.data_type)
    if len(data) != np.prod(tensor.dims, dtype=object) * dtype.itemsize:
        return None
    weight = SpilledWeight(spill, spill.add(data), dtype, list(tensor.dims))
    weight.doc_string = tensor.doc_string or None
    weight.metadata_props.update((entry.key, entry.value) for entry in tensor.metadata_props)
    return weight


def write(proto: onnx.ModelProto, left_out: Mapping[str, ir.TensorProtocol], path: Path) -> None:
    """Writes the model with these tensors as the data of its initializers that have none."""
    source = io.BytesIO(proto.SerializeToString())
    pieces: list[bytes | ir.TensorProtocol] = []
    for outer in _fields(source, 0, len(source.getbuffer())):
        if outer.tag != _GRAPH:
            pieces.append(_span(source, outer.start, outer.end))
            continue
        names = (tensor.name for tensor in proto.graph.initializer)
        graph: list[bytes | ir.TensorProtocol] = []
        for field in _fields(source, outer.content, outer.end):
            if field.tag == _INITIALIZER and (tensor := left_out.get(next(names))) is not None:
                described = _span(source, field.content, field.end)
                graph += _delimited(_INITIALIZER, [described, *_delimited(_RAW_DATA, [tensor])])
            else:
                graph.append(_span(source, field.start, field.end))
        pieces += _delimited(_GRAPH, graph)
    with open(path, "wb") as file:
        file.writelines(piece if isinstance(piece, bytes) else piece.tobytes() for piece in pieces)


class _Field(NamedTuple):
    """Positions in the file. `content` is after the tag and the length."""

    tag: int
    start: int
    content: int
    end: int


def _fields(file: BinaryIO, start: int, end: int) -> Iterator[_Field]:
    while start < end:
        file.seek(start)
        tag = _read_varint(file)
        kind = tag & 7
        number = _read_varint(file) if kind in (_VARINT, _DELIMITED) else 0
        length = {_VARINT: 0, _FIXED_64: 8, _DELIMITED: number, _FIXED_32: 4}.get(kind)
        content = file.tell()
        if length is None or content + length > end:
            raise DecodeError("a field runs past the end of its message")
        yield _Field(tag, start, content, content + length)
        start = content + length


def _span(file: BinaryIO, start: int, end: int) -> bytes:
    file.seek(start)
    return file.read(end - start)


def _read_varint(file: BinaryIO) -> int:
    number = 0
    for shift in range(0, 64, 7):
        if not (byte := file.read(1)):
            break
        number |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return number
    raise DecodeError("a number has no end")


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)


def _delimited(tag: int, content: Sequence[bytes | ir.TensorProtocol]) -> list[bytes | ir.TensorProtocol]:
    length = sum(len(piece) if isinstance(piece, bytes) else piece.nbytes for piece in content)
    return [_varint(tag) + _varint(length), *content]
