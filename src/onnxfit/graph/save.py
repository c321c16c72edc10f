"""Turns a model into a protobuf or into files."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import onnx
import onnx_ir as ir

from onnxfit import files, limits
from onnxfit.errors import UsageError
from onnxfit.graph import disguises, nodes, tensors, values
from onnxfit.graph.load import TEXT_SUFFIXES

_PAGE = 4096
_WORD = 16
# Runtimes map a tensor of this size, which needs it to start on a page.
_MAPPED_BYTES = 1 << 20
_ROOM_FOR_NODES = 128 << 20


def weights(model: ir.Model) -> dict[ir.Value, ir.TensorProtocol]:
    stored = (value for graph in nodes.graphs(model.graph) for value in graph.initializers.values())
    return {value: value.const_value for value in stored if value.const_value is not None}


def weight_bytes(model: ir.Model) -> int:
    return sum(map(_stored_bytes, weights(model).values()))


def _stored_bytes(tensor: ir.TensorProtocol) -> int:
    if isinstance(tensor, tensors.SparseWeight):
        return int(tensor.proto.ByteSize())
    return sum(map(len, tensor.numpy().flat)) if tensor.dtype is ir.DataType.STRING else tensor.nbytes


def needs_data_file(model: ir.Model) -> bool:
    too_large = weight_bytes(model) > limits.MAX_PROTOBUF_BYTES - _ROOM_FOR_NODES
    return too_large or any(map(tensors.is_on_disk, weights(model).values()))


def data_files(model: ir.Model) -> set[Path]:
    stored = weights(model).values()
    return {Path(tensor.path).resolve() for tensor in stored if isinstance(tensor, ir.ExternalTensor)}


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """The model with all its weights inside."""
    external = {value: t for value, t in weights(model).items() if isinstance(t, ir.ExternalTensor)}
    with _swapped({value: tensors.as_tensor(tensors.read(t)) for value, t in external.items()}):
        return _serialize(model)


def save(model: ir.Model, path: Path, spare: frozenset[Path] = frozenset()) -> None:
    """Writes the model, and `<name>.data` if its weights belong in a file, whole or not at all.

    `spare` holds files that another model still needs; the data file then takes another name.
    """
    path = _destination(model, path)
    files.check_writable(path)
    with files.staged(path.parent, path.name) as folder:
        stored = write(model, folder / path.name, _data_name(path, spare))
    for value, tensor in stored.items():  # the file that they were read from may just have been replaced
        tensor.base_dir = path.parent
        if value.const_value is not None and tensors.is_on_disk(value.const_value):
            value.const_value = tensor


def _destination(model: ir.Model, path: Path) -> Path:
    """A link is written through, unless a reader would then look for the data in the wrong folder."""
    as_named = path.parent.resolve() / path.name
    real = path.resolve()
    return as_named if real.parent != as_named.parent and needs_data_file(model) else real


def write(model: ir.Model, path: Path, data_name: str) -> dict[ir.Value, ir.ExternalTensor]:
    """Writes straight to `path`. Returns the weights that went to the data file."""
    stored: dict[ir.Value, ir.ExternalTensor] = {}
    if needs_data_file(model):
        with open(path.with_name(data_name), "wb") as file:
            for value, tensor in weights(model).items():
                inline = isinstance(tensor, tensors.SparseWeight) or tensor.dtype is ir.DataType.STRING
                if not inline and tensor.nbytes > tensors.SMALL_BYTES:
                    stored[value] = _append(file, tensor, data_name, values.name(value))
    with _swapped(dict(stored)):
        proto = _serialize(model)
    if path.suffix.lower() in TEXT_SUFFIXES:
        path.write_text(_as_text(proto), encoding="utf-8")
    else:
        path.write_bytes(proto.SerializeToString())
    return stored


def _data_name(path: Path, spare: frozenset[Path]) -> str:
    names = (f"{path.name}{f'.{number}' if number else ''}.data" for number in itertools.count())
    return next(name for name in names if path.with_name(name).resolve() not in spare)


def _append(file: BinaryIO, tensor: ir.TensorProtocol, location: str, name: str) -> ir.ExternalTensor:
    alignment = _PAGE if tensor.nbytes >= _MAPPED_BYTES else _WORD
    file.write(bytes(-file.tell() % alignment))
    offset = file.tell()
    if isinstance(tensor, ir.ExternalTensor):
        tensor.tofile(file)
    else:
        file.write(tensor.tobytes())
    shape = ir.Shape(tensor.shape.numpy())
    return ir.ExternalTensor(location, offset, file.tell() - offset, tensor.dtype, shape=shape, name=name)


@contextmanager
def _swapped(replacements: dict[ir.Value, ir.TensorProtocol]) -> Iterator[None]:
    originals = {value: value.const_value for value in replacements}
    try:
        for value, tensor in replacements.items():
            value.const_value = tensor
        yield
    finally:
        for value, original in originals.items():
            value.const_value = original


def _serialize(model: ir.Model) -> onnx.ModelProto:
    sparse = {value: t for value, t in weights(model).items() if isinstance(t, tensors.SparseWeight)}
    with _swapped({value: ir.tensor([0]) for value in sparse}):
        proto = ir.serde.serialize_model(model)
    informative = {  # an initializer states its own type and shape, and a known op's type goes without saying
        value.name
        for node in nodes.walk(model.graph)
        for value in node.outputs
        if value.shape is not None or not node.version or value.doc_string or value.metadata_props
    }
    for graph in disguises.graphs_of(proto.graph):
        described = [info for info in graph.value_info if info.name in informative]
        del graph.value_info[:]
        graph.value_info.extend(described)
    disguises.restore_sparse(proto, {values.name(value): tensor for value, tensor in sparse.items()})
    disguises.restore_maps(proto)
    return proto


def _as_text(proto: onnx.ModelProto) -> str:
    """The printer cannot spell every tensor, so the text is read back before it is trusted."""
    text = onnx.printer.to_text(proto)
    try:
        reread = onnx.parser.parse_model(text).graph
    except onnx.parser.ParseError as error:
        raise UsageError("this model cannot be written as ONNX text; give the output the suffix .onnx") from error
    to_array = onnx.numpy_helper.to_array
    pairs = zip(proto.graph.initializer, reread.initializer)
    if proto.graph.sparse_initializer or any(
        not a.external_data and to_array(a).tobytes() != to_array(b).tobytes() for a, b in pairs
    ):
        raise UsageError("ONNX text would change this model's weights; give the output the suffix .onnx")
    return text
