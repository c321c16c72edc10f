"""Opens a model from a file or from memory, and names the cause when it cannot."""

from __future__ import annotations

import mmap
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple, TypeAlias

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from onnxfit import limits
from onnxfit.errors import ModelError
from onnxfit.graph import nodes, normalize, saturation, spilling, storage, tensors, unsupported_types

ModelSource: TypeAlias = str | os.PathLike[str] | onnx.ModelProto | ir.Model

TEXT_SUFFIXES = (".onnxtxt", ".onnxtext")
_LONGEST_DETAIL = 300
_LONGEST_MAGIC = 64


class _Format(NamedTuple):
    offset: int
    magic: bytes
    description: str


_OTHER_FORMATS = (
    _Format(0, b"version https://git-lfs", "a Git LFS pointer, not the model; fetch the model with 'git lfs pull'"),
    _Format(4, b"TFL3", "a TFLite model; convert it to ONNX first, for example with tf2onnx"),
    _Format(4, b"ORTM", "in ONNX Runtime's .ort format; pass the .onnx file that it was made from"),
    _Format(0, b"PK\x03\x04", "a zip archive, such as a PyTorch or Keras checkpoint; export it to ONNX first"),
    _Format(0, b"\x89HDF", "an HDF5 file, such as a Keras model; export it to ONNX first"),
    _Format(0, b"\x1f\x8b", "gzip-compressed; unpack it first"),
    _Format(0, b"GGUF", "a GGUF model, not an ONNX model"),
    _Format(0, b"<!DOCTYPE", "a web page, not a model; download the raw file"),
    _Format(0, b"<!doctype", "a web page, not a model; download the raw file"),
)


def load(source: ModelSource) -> ir.Model:
    """A private, checked and sorted copy of the model. Weights in external files stay on disk."""
    if isinstance(source, ir.Model):
        model = _copy(source)
    elif isinstance(source, onnx.ModelProto):
        proto = onnx.ModelProto()
        proto.CopyFrom(source)
        model = _deserialize(proto, None)
    elif isinstance(source, str | os.PathLike):
        model = _read(Path(source))
    else:
        raise ModelError(f"expected a path, onnx.ModelProto or onnx_ir.Model, not {type(source).__name__}")
    saturation.unwrap(model)
    normalize.normalize(model)
    return model


def data_files(path: Path) -> set[Path]:
    """The data files of a stored model. They are looked for as bytes first, since most models have none."""
    if not path.is_file() or not 0 < path.stat().st_size <= limits.MAX_PROTOBUF_BYTES:
        return set()
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if content.find(b"location") < 0:
            return set()
    return storage.data_files(_read(path))


def _read(path: Path) -> ir.Model:
    proto, spilled = _parse(path)
    model = _deserialize(proto, path.absolute())
    for name, weight in spilled.items():
        weight.name = name
        model.graph.initializers[name].const_value = weight
    return model


def _parse(path: Path) -> tuple[onnx.ModelProto, Mapping[str, spilling.SpilledWeight]]:
    try:
        if (size := path.stat().st_size) > limits.MAX_PROTOBUF_BYTES:
            raise ModelError(f"{path} is over protobuf's 2 GiB limit; save the weights as external data")
        if path.suffix.lower() in TEXT_SUFFIXES:
            return _parse_text(path), {}
        is_large = size > limits.MAX_BYTES_IN_MEMORY
        with open(path, "rb") as file:
            data = file.read(_LONGEST_MAGIC if is_large else -1)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    if not data:
        raise ModelError(f"{path} is empty")
    for offset, magic, description in _OTHER_FORMATS:
        if data.startswith(magic, offset):
            raise ModelError(f"{path} is {description}")
    try:
        if not is_large:
            return onnx.load_model_from_string(data), {}
        with open(path, "rb") as file:
            return spilling.read(file)
    except OSError as error:
        raise ModelError(f"cannot copy {path} to the temporary folder ({error.strerror}); set TMPDIR") from error
    except DecodeError as error:
        if "depth" in str(error).lower():
            raise ModelError(f"{path} nests subgraphs past the limit of {limits.MAX_NESTING}") from error
        if data.startswith(b"\x08"):  # the tag of ir_version, which every writer puts first
            raise ModelError(f"{path} is truncated or corrupt; copy or download it again") from error
        raise ModelError(f"{path} is not an ONNX model (ONNX text needs the suffix .onnxtxt)") from error


def _parse_text(path: Path) -> onnx.ModelProto:
    try:
        if not (text := path.read_text(encoding="utf-8-sig")).strip():
            raise ModelError(f"{path} is empty")
        return onnx.parser.parse_model(text)
    except (UnicodeDecodeError, onnx.parser.ParseError) as error:
        detail = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else error
        raise ModelError(f"{path} is not valid ONNX text: {' '.join(str(detail).split())[:_LONGEST_DETAIL]}") from error


def _deserialize(proto: onnx.ModelProto, path: Path | None) -> ir.Model:
    if not proto.HasField("graph") or not proto.opset_import:
        raise ModelError("the model has no graph or no opset; it is truncated, or is not an ONNX model")
    if proto.training_info:
        raise ModelError("the model holds training graphs, which would be lost; export it for inference")
    _check_size(proto.graph)
    for graph in unsupported_types.graphs_of(proto.graph):
        _let_inputs_keep_their_types(graph)
        _check_nodes(graph.node)
        _check_sparse(graph.sparse_initializer)
    for function in proto.functions:
        _check_nodes(function.node)
    unsupported_types.hide_maps(proto)
    try:
        sparse = unsupported_types.set_sparse_aside(proto)
        model = ir.serde.deserialize_model(proto)
    except (ir.serde.SerdeError, ValueError, IndexError) as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise ModelError(f"the model is malformed: {str(cause)[:_LONGEST_DETAIL]}") from error
    for slot in storage.slots(model):
        if isinstance(slot.tensor, ir.ExternalTensor):
            slot.put(_located(slot.tensor, path))
    unsupported_types.fill_placeholders(model, sparse)
    return model


def _check_size(root: onnx.GraphProto) -> None:
    """Refuses a model past the limits before any time goes into reading it."""
    count = 0
    pending = [(root, 0)]
    while pending:
        graph, depth = pending.pop()
        count += len(graph.node)
        normalize.check_size(count, depth)
        pending += [(attr.g, depth + 1) for node in graph.node for attr in node.attribute if attr.HasField("g")]


def _check_nodes(members: Iterable[onnx.NodeProto]) -> None:
    for node in members:
        for attr in node.attribute:
            if attr.type == onnx.AttributeProto.UNDEFINED:
                label = node.name or next(iter(node.output), "")
                raise ModelError(
                    f"attribute '{attr.name}' of {node.op_type} '{label}' has no type, so no runtime loads the model; "
                    "export it again, or set the attribute with onnx.helper.make_attribute"
                )
            if attr.type == onnx.AttributeProto.SPARSE_TENSOR:
                _check_sparse([attr.sparse_tensor])


def _check_sparse(stored: Iterable[onnx.SparseTensorProto]) -> None:
    """They are saved as they were read, so the result would refer to a data file that is not its own."""
    for sparse in stored:
        if sparse.values.external_data or sparse.indices.external_data:
            raise ModelError(f"sparse weight '{sparse.values.name}' lies in a data file; store it inside the model")


def _let_inputs_keep_their_types(graph: onnx.GraphProto) -> None:
    """onnx-ir keeps the last description of a value, but runtimes go by what an input itself declares."""
    declared = {info.name: info.type for info in graph.input if info.HasField("type")}
    for info in (*graph.output, *graph.value_info):
        if info.name in declared:
            info.type.CopyFrom(declared[info.name])


def _located(tensor: ir.ExternalTensor, model_path: Path | None) -> ir.ExternalTensor:
    """The tensor at the place where its file really is."""
    if model_path is None:
        raise ModelError("the ModelProto refers to external data that is not loaded; pass the model's path")
    path = Path(os.path.realpath(model_path.parent / tensor.location))
    # In a model hub's cache, the model and its data are both links into one other folder.
    allowed = (model_path.parent.resolve(), model_path.resolve().parent)
    folder = next((candidate for candidate in allowed if path.is_relative_to(candidate)), None)
    if folder is None:
        raise ModelError(f"external data '{tensor.location}' lies outside the model's folder; copy it there")
    if not path.is_file():
        raise ModelError(f"external data file '{tensor.location}' is missing; it belongs beside the model")
    start = 0 if tensor.offset is None else tensor.offset
    if path.stat().st_size < start + tensor.nbytes:
        raise ModelError(f"external data file '{tensor.location}' is truncated: '{tensor.name}' is cut off")
    located = ir.ExternalTensor(
        path.relative_to(folder).as_posix(),
        tensor.offset,
        tensor.length,
        tensor.dtype,
        shape=tensor.shape,
        name=tensor.name,
        doc_string=tensor.doc_string,
        metadata_props=tensor.metadata_props,
        base_dir=folder,
    )
    try:
        tensors.read(located)  # maps the file without reading it, and applies onnx-ir's own path rules
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read external data '{tensor.location}': {error}") from error
    return located


def _copy(source: ir.Model) -> ir.Model:
    """A clone shares tensors, and renaming a value renames its tensor, so each gets a stand-in."""
    try:
        model = source.clone()
    except (RuntimeError, ValueError):  # clone() needs sorted nodes
        return _deserialize(ir.serde.serialize_model(source), None)
    for graph in nodes.graphs(model.graph):
        for value in graph.initializers.values():
            if value.const_value is not None:
                value.const_value = tensors.stand_in(value.const_value)
    return model
