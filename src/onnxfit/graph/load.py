"""Opens a model from a file or from memory, and names the cause when it cannot."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from onnxfit import limits
from onnxfit.errors import ModelError
from onnxfit.graph import nodes, normalize, tensors

ModelSource: TypeAlias = str | os.PathLike[str] | onnx.ModelProto | ir.Model

TEXT_SUFFIXES = (".onnxtxt", ".onnxtext")

# (offset, magic bytes, what the file then is)
_OTHER_FORMATS = (
    (0, b"version https://git-lfs", "a Git LFS pointer, not the model; fetch the model with 'git lfs pull'"),
    (4, b"TFL3", "a TFLite model; convert it to ONNX first, for example with tf2onnx"),
    (4, b"ORTM", "in ONNX Runtime's .ort format; pass the .onnx file that it was made from"),
    (0, b"PK\x03\x04", "a zip archive, such as a PyTorch or Keras checkpoint; export it to ONNX first"),
    (0, b"\x89HDF", "an HDF5 file, such as a Keras model; export it to ONNX first"),
    (0, b"\x1f\x8b", "gzip-compressed; unpack it first"),
    (0, b"GGUF", "a GGUF model, not an ONNX model"),
    (0, b"<!DOCTYPE", "a web page, not a model; download the raw file"),
    (0, b"<!doctype", "a web page, not a model; download the raw file"),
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
        model = _deserialize(_read(Path(source)), Path(source).absolute().parent)
    else:
        raise ModelError(f"expected a path, onnx.ModelProto or onnx_ir.Model, not {type(source).__name__}")
    normalize.normalize(model)
    return model


def _read(path: Path) -> onnx.ModelProto:
    try:
        if path.stat().st_size > limits.MAX_PROTOBUF_BYTES:
            raise ModelError(f"{path} is over protobuf's 2 GiB limit; save the weights as external data")
        if path.suffix.lower() in TEXT_SUFFIXES:
            return _parse_text(path)
        data = path.read_bytes()
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    if not data:
        raise ModelError(f"{path} is empty")
    for offset, magic, description in _OTHER_FORMATS:
        if data.startswith(magic, offset):
            raise ModelError(f"{path} is {description}")
    try:
        return onnx.load_model_from_string(data)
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
        raise ModelError(f"{path} is not valid ONNX text: {' '.join(str(detail).split())[:300]}") from error


def _deserialize(proto: onnx.ModelProto, folder: Path | None) -> ir.Model:
    if not proto.HasField("graph") or not proto.opset_import:
        raise ModelError("the model has no graph or no opset; it is truncated, or is not an ONNX model")
    if proto.training_info:
        raise ModelError("the model holds training graphs, which would be lost; export it for inference")
    sparse = _set_sparse_weights_aside(proto)
    try:
        model = ir.serde.deserialize_model(proto)
    except (ir.serde.SerdeError, ValueError) as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise ModelError(f"the model is malformed: {str(cause)[:300]}") from error
    for tensor in _stored_tensors(model):
        if isinstance(tensor, ir.ExternalTensor):
            _locate(tensor, folder)
    for graph in nodes.graphs(model.graph) if sparse else ():
        for name in sparse.keys() & graph.initializers.keys():
            graph.initializers[name].const_value = sparse[name]
    return model


def _set_sparse_weights_aside(proto: onnx.ModelProto) -> dict[str, tensors.SparseWeight]:
    """Leaves a dense placeholder for each. This one walk of the proto also enforces the size limits."""
    sparse = {}
    count = 0
    pending = [(proto.graph, 0)]
    while pending:
        graph, depth = pending.pop()
        count += len(graph.node)
        normalize.check_size(count, depth)
        stored = [(weight.values.name, weight) for weight in graph.sparse_initializer]
        for node in list(graph.node):
            for attr in node.attribute:
                if attr.type == onnx.AttributeProto.GRAPH:
                    pending.append((attr.g, depth + 1))
                elif attr.type == onnx.AttributeProto.SPARSE_TENSOR and node.op_type == "Constant":
                    stored.append((node.output[0], attr.sparse_tensor))
                    graph.node.remove(node)
        for name, weight in stored:
            sparse[name] = tensors.SparseWeight(weight)
            graph.initializer.add(name=name, data_type=weight.values.data_type, dims=weight.dims)
    return sparse


def _stored_tensors(model: ir.Model) -> Iterator[ir.TensorProtocol]:
    for root in (model.graph, *(function.graph for function in model.functions.values())):
        for graph in nodes.graphs(root):
            yield from graph.initializers.tensors()
            for node in graph:
                for attr in node.attributes.data.values():
                    if attr.type is ir.AttributeType.TENSOR and attr.value is not None:
                        yield attr.value


def _locate(tensor: ir.ExternalTensor, folder: Path | None) -> None:
    if folder is None:
        raise ModelError("the ModelProto refers to external data that is not loaded; pass the model's path")
    path = folder / tensor.location
    if not path.resolve().is_relative_to(folder.resolve()):
        raise ModelError(f"external data '{tensor.location}' lies outside the model's folder; copy it there")
    if not path.is_file():
        raise ModelError(f"external data file '{tensor.location}' is missing; it belongs in {folder}")
    if path.stat().st_size < (tensor.offset or 0) + tensor.nbytes:
        raise ModelError(f"external data file '{tensor.location}' is truncated: '{tensor.name}' is cut off")
    tensor.base_dir = folder
    try:
        tensors.read(tensor)  # maps the file without reading it, and applies onnx-ir's own path rules
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read external data '{tensor.location}': {error}") from error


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
