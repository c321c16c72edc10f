"""Reads target profiles from TOML, and says exactly what is wrong with a faulty one."""

from __future__ import annotations

import dataclasses
import enum
import functools
import os
import tomllib
import types
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from onnxfit.analysis import cost_models
from onnxfit.errors import UsageError, unknown_name
from onnxfit.graph import normalize
from onnxfit.qdq.groups import Selector
from onnxfit.targets.conditions import Conditions, type_name
from onnxfit.targets.target import SelectorEntry, Target

FORMAT_VERSION = 1
BUILT_IN = (
    "generic",
    "cpu",
    "openvino",
    "qnn",
    "rknn",
    "webgpu",
    "nnapi",
    "coreml",
    "xnnpack",
    "tensorrt",
    "tensorrt-dla",
)

_FOLDER = Path(__file__).with_name("profiles")
_MAX_BYTES = 1 << 20
_NOT_INHERITED = ("name", "description", "source", "checked")
_TYPE_KEYS = ("types", "quantized_types", "input_types", "boundary_types", "fatal_types")
_OP_KEYS = ("ops", "without_ops", "fatal_ops", "stop_ops", "trivial_ops", "follows", "feeds")
_TYPE_ALIASES = {
    "float": "float32",
    "fp32": "float32",
    "fp16": "float16",
    "half": "float16",
    "double": "float64",
}
# Standard ops that the oldest onnx that is supported does not have. A profile may name them all the same.
_RECENT_OPS = frozenset(
    [
        "BitCast",
        "CausalConvWithState",
        "CumProd",
        "DequantizePacked",
        "Expm1",
        "GeGLU",
        "GroupedMatMul",
        "LinearAttention",
        "Log1p",
        "LogCumSumExp",
        "Pack",
        "SwiGLU",
        "Swish",
        "TensorScatter",
        "Unpack",
    ]
)
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "a string"}


def load_target(target: str | os.PathLike[str], read: list[Path] | None = None) -> Target:
    """By the name of a built-in profile, in any letter case, or by the path of a file.

    `read` gains the profile's file, and those that it extends.
    """
    path = _locate(os.fspath(target), Path())
    try:
        table = _read(path, [] if read is None else read)
        table.setdefault("name", path.stem)
        table["layout"] = _choice(table.get("layout", "nchw"), ("nchw", "nhwc"), "layout")
        if table.get("cost_model"):
            table["cost_model"] = _choice(table["cost_model"], cost_models.BY_NAME, "cost model", "cost_model")
        shared = _table(table.get("every_op", {}), "every_op")
        _convert(Conditions, shared, "every_op")
        table["ops"] = {op: _merged(shared, _table(own, f"ops.{op}")) for op, own in table.get("ops", {}).items()}
        return typing.cast("Target", _convert(Target, table, ""))
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from error


def _locate(name: str, folder: Path) -> Path:
    if (spelled := name.strip().lower().replace("_", "-")) in BUILT_IN:
        return _FOLDER / f"{spelled}.toml"
    if (folder / name).is_file():
        return folder / name
    if Path(name).suffix or os.sep in name:
        raise UsageError(f"there is no target profile {folder / name}")
    raise unknown_name("target", name, BUILT_IN)


def _read(path: Path, read: list[Path]) -> dict[str, Any]:
    """The file's table, laid over that of the profile that it extends."""
    if path.resolve() in read:
        raise UsageError("extends: the profiles extend each other in a cycle")
    read.append(path.resolve())
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise UsageError("a profile is at most 1 MiB; is this the right file?")
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
        raise UsageError(f"not a UTF-8 TOML file: {error}") from error
    keys = ["format_version", "extends", *(entry.name for entry in dataclasses.fields(Target))]
    table = {_choice(key, keys, "key"): value for key, value in table.items()}
    version = table.pop("format_version", None)
    if version is None:
        raise UsageError(f"format_version is missing; start the file with 'format_version = {FORMAT_VERSION}'")
    if str(version).strip() != str(FORMAT_VERSION):
        raise UsageError(f"format_version is {version!r}, and this onnxfit reads {FORMAT_VERSION}")
    table["ops"] = {_op(op, "ops"): own for op, own in _table(table.get("ops", {}), "ops").items()}
    if "extends" not in table:
        return table
    parent = _locate(_convert(str, table.pop("extends"), "extends"), path.parent)
    base = {k: v for k, v in _read(parent, read).items() if k not in _NOT_INHERITED}
    merged = _merged(base, table)
    for key in ("optimizers", "selectors", "without_ops"):
        if isinstance(table.get(key), list):
            merged[key] = base.get(key, []) + table[key]
    return merged


def _merged(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    result = dict(base)
    for key, value in over.items():
        both_tables = isinstance(value, dict) and isinstance(base.get(key), dict)
        result[key] = _merged(base[key], value) if both_tables else value
    return result


def _table(value: Any, key: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise UsageError(f"{key}: expected a table, not {value!r}")
    return value


def _choice(text: Any, choices: typing.Iterable[str], kind: str, key: str = "") -> str:
    """Letter case, spaces and hyphens for underscores make no difference."""
    by_spelling = {choice.lower().replace("-", "_"): choice for choice in choices}
    if (found := by_spelling.get(str(text).strip().lower().replace("-", "_"))) is None:
        raise UsageError(f"{key + ': ' if key else ''}{unknown_name(kind, str(text), by_spelling.values())}")
    return found


def _op(name: str, key: str) -> str:
    """An op of another domain is written `domain:Op`, and a plugin with no domain `:Op`."""
    if ":" in name or name in _RECENT_OPS or normalize.schema(name, onnx.defs.onnx_opset_version()):
        return name.strip().removeprefix(":")
    return _choice(name, (s.name for s in onnx.defs.get_all_schemas() if not s.domain), "op", key)


def _convert(hint: Any, value: Any, key: str) -> Any:
    """Checks a TOML value against the annotation of the field that will hold it."""
    origin = typing.get_origin(hint)
    arguments = typing.get_args(hint)
    leaf = key.rpartition(".")[2]
    if hint is Any:
        return value
    if hint is Selector:
        return _convert(SelectorEntry, value, key).selector()
    if origin is types.UnionType:
        return _convert(arguments[0], value, key)
    if origin is tuple:
        items = [_convert(arguments[0], item, key) for item in (value if isinstance(value, list) else [value])]
        if leaf in _TYPE_KEYS:
            names = list(map(type_name, ir.DataType))
            return tuple(_choice(_TYPE_ALIASES.get(item.strip().lower(), item), names, "type", key) for item in items)
        return tuple(_op(item, key) for item in items) if leaf in _OP_KEYS else tuple(items)
    if origin is not None:
        entries = _table(value, key).items()
        return {_key(arguments[0], name, key): _convert(arguments[1], item, f"{key}.{name}") for name, item in entries}
    if issubclass(hint, enum.StrEnum):
        return hint(_choice(value, map(str, hint), "value", key))
    if dataclasses.is_dataclass(hint):
        return _record(hint, _table(value, key), key)
    if hint is float and type(value) is int:
        return float(value)
    if type(value) is not hint:
        raise UsageError(f"{key}: expected {_KINDS[hint]}, not {value!r}")
    return value


def _key(hint: type, name: str, key: str) -> str | int:
    if hint is int and not name.isdecimal():
        raise UsageError(f"{key}: expected the position of an input, not '{name}'")
    return int(name) if hint is int else name


def _record(kind: Any, table: dict[str, Any], key: str) -> Any:
    hints = _field_types(kind)
    fields = {_choice(name, hints, "key", key): value for name, value in table.items()}
    if "name" in hints and "name" not in fields:
        raise UsageError(f"{key}: 'name' is missing")
    record = kind(**{name: _convert(hints[name], value, f"{key}.{name}".lstrip(".")) for name, value in fields.items()})
    if kind is Conditions and record.output_quantization is not None and len(record.output_quantization) != 2:
        raise UsageError(f"{key}.output_quantization: expected a scale and a zero point")
    schema = normalize.schema(key.removeprefix("ops.").removesuffix(".any_of"), onnx.defs.onnx_opset_version())
    if schema is not None and kind is Conditions:
        for name in (*record.attributes, *record.absent_attributes, *record.stated_attributes, *record.max_attributes):
            if name not in schema.attributes:
                raise UsageError(f"{key}: {unknown_name('attribute', name, schema.attributes)}")
    return record


@functools.cache
def _field_types(kind: type) -> dict[str, Any]:
    return typing.get_type_hints(kind)
