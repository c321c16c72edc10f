"""Turns a model into a protobuf or into files."""

from __future__ import annotations

import hashlib
from pathlib import Path
from typing import BinaryIO

import onnx
import onnx_ir as ir

from onnxfit import files, limits
from onnxfit.errors import UsageError
from onnxfit.graph import nodes, saturation, spilling, storage, tensors, unsupported_types, values
from onnxfit.graph.load import TEXT_SUFFIXES

_PAGE = 4096
_WORD = 16
# Runtimes map a tensor of this size, which needs it to start on a page.
_MAPPED_BYTES = 1 << 20
_ROOM_FOR_NODES = 128 << 20
_DIGEST_DIGITS = 12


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
    held = [slot.tensor for slot in storage.slots(model)]
    too_large = sum(map(_stored_bytes, held)) > limits.MAX_PROTOBUF_BYTES - _ROOM_FOR_NODES
    return too_large or any(map(tensors.is_on_disk, held))


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """The model with all its weights inside."""
    model = saturation.wrapped(model)
    external = (slot for slot in storage.slots(model) if isinstance(slot.tensor, ir.ExternalTensor))
    with storage.swapped([(slot, tensors.in_memory(slot.tensor)) for slot in external]):
        return _serialize(model)


def save(model: ir.Model, path: Path) -> list[Path]:
    """Writes the model whole or not at all. Returns the files: the model's, and a data file if it needs one."""
    path = _destination(model, path)
    files.check_writable(path)
    with files.staged(path.parent, path.name) as folder:
        written = write(model, folder / path.name)
    return [path.with_name(file.name) for file in written]


def _destination(model: ir.Model, path: Path) -> Path:
    """A link is written through, unless a reader would then look for the data in the wrong folder."""
    as_named = path.parent.resolve() / path.name
    real = path.resolve()
    return as_named if real.parent != as_named.parent and needs_data_file(model) else real


def write(model: ir.Model, path: Path, *, is_temporary: bool = False) -> list[Path]:
    """Writes straight into a folder of our own, and returns the files.

    The data file is named after its content. So no name ever stands for other weights than it once did.
    A temporary model always gets a data file, which a runtime can map, and is spared the time that such a name takes.
    """
    model = saturation.wrapped(model)
    written = [path]
    moved: list[tuple[storage.Slot, ir.TensorProtocol]] = []
    if is_temporary or needs_data_file(model):
        held = storage.slots(model)
        large = [slot for slot in held if _belongs_in_data_file(slot.tensor)]
        data_file, offsets = _write_data([slot.tensor for slot in large], path)
        data_file = data_file if is_temporary else _named_after_content(data_file)
        written.append(data_file)
        moved = [(slot, _stored_at(slot.tensor, data_file.name, offset)) for slot, offset in zip(large, offsets)]
        moved += _small_ones_loaded(held)
    elif weight_bytes(model) > limits.MAX_BYTES_IN_MEMORY and path.suffix.lower() not in TEXT_SUFFIXES:
        _write_weight_by_weight(model, path)
        return written
    with storage.swapped(moved):
        proto = _serialize(model)
    if path.suffix.lower() in TEXT_SUFFIXES:
        path.write_text(_as_text(proto), encoding="utf-8")
    else:
        path.write_bytes(proto.SerializeToString())
    return written


def _write_weight_by_weight(model: ir.Model, path: Path) -> None:
    own = {values.name(value): tensor for value, tensor in weights(model).items() if value.graph is model.graph}
    large = {name: t for name, t in own.items() if _belongs_in_data_file(t) and t.nbytes >= spilling.LARGE_BYTES}
    slots = (storage.slot_of(model.graph.initializers[name]) for name in large)
    with storage.swapped([(slot, _without_data(slot.tensor)) for slot in slots]):
        proto = _serialize(model)
    for stored in (stored for stored in proto.graph.initializer if stored.name in large):
        stored.ClearField("external_data")
        stored.ClearField("data_location")
    spilling.write(proto, large, path)


def _without_data(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    described = _stored_at(tensor, "nowhere", 0)
    described.doc_string = tensor.doc_string
    described.metadata_props.update(tensor.metadata_props)
    return described


class Variants:
    """Writes variants of one model into a folder of our own. The weights that they keep are written only once."""

    def __init__(self, model: ir.Model, folder: Path) -> None:
        self._folder = folder
        self._kept = [slot.tensor for slot in storage.slots(model)]  # so that their ids stay theirs
        self._shared = self._stored(self._kept, "shared" + files.DATA_SUFFIX)

    def write(self, variant: ir.Model) -> Path:
        """In the place of the one before, which nothing may still have open."""
        variant = saturation.wrapped(variant)
        held = storage.slots(variant)
        own = [slot.tensor for slot in held if id(slot.tensor) not in self._shared]
        stored = self._shared | self._stored(own, "variant" + files.DATA_SUFFIX)
        moved = [(slot, stored[id(slot.tensor)]) for slot in held if id(slot.tensor) in stored]
        path = self._folder / "variant.onnx"
        with storage.swapped(moved + _small_ones_loaded(held)):
            path.write_bytes(_serialize(variant).SerializeToString())
        return path

    def _stored(self, held: list[ir.TensorProtocol], name: str) -> dict[int, ir.TensorProtocol]:
        with open(self._folder / name, "wb") as file:
            return {id(t): _stored_at(t, name, _append(file, t)) for t in held if _belongs_in_data_file(t)}


def _small_ones_loaded(held: list[storage.Slot]) -> list[tuple[storage.Slot, ir.TensorProtocol]]:
    small = (slot for slot in held if not _belongs_in_data_file(slot.tensor) and tensors.is_on_disk(slot.tensor))
    return [(slot, tensors.in_memory(slot.tensor)) for slot in small]


def _belongs_in_data_file(tensor: ir.TensorProtocol) -> bool:
    stays_inline = isinstance(tensor, tensors.SparseWeight) or tensor.dtype is ir.DataType.STRING
    return not stays_inline and tensor.nbytes > tensors.SMALL_BYTES


def _write_data(stored: list[ir.TensorProtocol], model_path: Path) -> tuple[Path, list[int]]:
    """Returns the data file, and the offset of each tensor in it."""
    unnamed = model_path.with_name(model_path.name + files.DATA_SUFFIX)
    with open(unnamed, "wb") as file:
        offsets = [_append(file, tensor) for tensor in stored]
    return unnamed, offsets


def _named_after_content(unnamed: Path) -> Path:
    with open(unnamed, "rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()[:_DIGEST_DIGITS]
    return unnamed.rename(unnamed.with_suffix(f".{digest}{files.DATA_SUFFIX}"))


def _append(file: BinaryIO, tensor: ir.TensorProtocol) -> int:
    alignment = _PAGE if tensor.nbytes >= _MAPPED_BYTES else _WORD
    file.write(bytes(-file.tell() % alignment))
    offset = file.tell()
    if isinstance(tensor, ir.ExternalTensor):
        tensor.tofile(file)
    else:
        file.write(tensor.tobytes())
    return offset


def _stored_at(tensor: ir.TensorProtocol, location: str, offset: int) -> ir.ExternalTensor:
    shape = ir.Shape(tensor.shape.numpy())
    return ir.ExternalTensor(location, offset, tensor.nbytes, tensor.dtype, shape=shape, name=tensor.name or "")


def _serialize(model: ir.Model) -> onnx.ModelProto:
    sparse = {value: t for value, t in weights(model).items() if isinstance(t, tensors.SparseWeight)}
    placeholders = (slot for slot in storage.slots(model) if isinstance(slot.tensor, tensors.SparseWeight))
    with storage.swapped([(slot, ir.tensor([0])) for slot in placeholders] if sparse else []):
        proto = ir.serde.serialize_model(model)
    informative = {  # an initializer states its own type and shape, and a known op's type goes without saying
        value.name
        for node in nodes.walk(model.graph)
        for value in node.outputs
        if value.shape is not None or not node.version or value.doc_string or value.metadata_props
    }
    for graph in unsupported_types.graphs_of(proto.graph):
        described = [info for info in graph.value_info if info.name in informative]
        del graph.value_info[:]
        graph.value_info.extend(described)
    unsupported_types.restore_sparse(proto, {values.name(value): tensor for value, tensor in sparse.items()})
    unsupported_types.restore_maps(proto)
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
