"""The one table of options. It gives the commands' flags, the Python keywords and the keys of a recipe.

Nothing heavy is imported here, so that `--help` is instant.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from onnxfit.errors import UsageError
from onnxfit.options import parsing
from onnxfit.options.parsing import OpenShape
from onnxfit.options.rows import Form, Row, flag_of, option, switch

_OPTIMIZE = ("optimize",)
_CHANGES = "changes"
_ENDS = "inputs and outputs"
_LIVE = "streaming"
_MEMORY = "memory"
_SPEED = "speed on this machine"
_PASSES = "passes (see 'onnxfit passes')"


def _layout(summary: str) -> Any:
    return option(parsing.layouts, "[NAME=]nchw|nhwc", summary, _ENDS, form=Form.BY_NAME)


@dataclass(frozen=True)
class Options:
    """What was asked of a command, in the one form that the rest of the program reads. A field is a keyword."""

    target: str | Path = option(
        parsing.path_or_name,
        "NAME|FILE",
        "a profile from 'onnxfit targets', or your own",
        default="generic",
        commands=("optimize", "inspect", "partition"),
    )
    input_shape: Mapping[str, OpenShape] = option(
        parsing.open_shapes,
        "[NAME=]1,3,224,224",
        "pin a dynamic input; repeat for others",
        form=Form.BY_NAME,
        commands=("optimize", "split", "inspect", "verify", "partition"),
    )
    data: object = option(
        parsing.as_given,
        "FILE.npz|FOLDER",
        "real inputs: samples stacked in one file, or a file or photo for each",
        commands=("optimize", "split", "inspect", "verify", "run"),
    )
    verify: bool = switch("do not run the result against the original", default=True, commands=("optimize", "split"))
    strict: bool = switch("fail, and write nothing, if a result could not be verified", commands=("optimize", "build"))
    rtol: float | None = option(
        parsing.tolerance, "X", "allow X times each element of the original's outputs", commands=("optimize", "verify")
    )
    atol: float | None = option(parsing.tolerance, "X", "allow X for each element", commands=("optimize", "verify"))
    keep_initializer_inputs: bool = switch("leave listed weights overridable")

    inputs: tuple[str, ...] = option(
        parsing.names, "NAME,...", "start at these inner tensors", _CHANGES, form=Form.LIST
    )
    outputs: tuple[str, ...] = option(
        parsing.names, "NAME,...", "keep only these tensors as outputs", _CHANGES, form=Form.LIST
    )
    dim: Mapping[str, int] = option(
        parsing.named_lengths, "NAME=128", "pin a named length in every input", _CHANGES, form=Form.PAIRS
    )
    resize_input: Mapping[str, OpenShape] = option(
        parsing.open_shapes, "[NAME=]1,3,320,320", "change a fixed size", _CHANGES, form=Form.BY_NAME
    )
    batch: int | str | None = option(parsing.batch, "8|NAME", "another batch size, or a name for any size", _CHANGES)
    last_token: bool = switch("return a language model's logits for the last position alone", _CHANGES)
    opset: int | None = option(parsing.opset, "N", "convert to this opset", _CHANGES)
    precision: str | None = option(
        parsing.precision, "float16|float32|int8|int4", "compute in this type; int8 and int4 need --data", _CHANGES
    )
    max_error: float | None = option(
        parsing.max_error, "PERCENT", "the most that may be lost (default: 5%; for int4, 12%)", _CHANGES
    )
    keep_float: tuple[str, ...] = option(
        parsing.names, "NODE,...", "do not quantize these; * matches any text", _CHANGES, form=Form.LIST
    )

    input_layout: Mapping[str, str] = _layout("the layout that image inputs should have")
    output_layout: Mapping[str, str] = _layout("the layout that image outputs should have")
    current_layout: Mapping[str, str] = _layout("the layout that a tensor has now, where it cannot be detected")
    input_type: tuple[str, ...] = option(
        parsing.element_types, "TYPE", "uint8 for raw bytes, or float16, float32 or int32", _ENDS, form=Form.LIST
    )
    input_format: str = option(
        parsing.input_format, "rgba|nv12|nv21", "the format that frames arrive in", _ENDS, default="rgb"
    )
    yuv_matrix: str | None = option(parsing.yuv_matrix, "bt601|bt709", "of YUV frames (default: bt601)", _ENDS)
    yuv_range: str | None = option(parsing.yuv_range, "limited|full", "of YUV frames (default: limited)", _ENDS)
    frame_size: tuple[int, int] | None = option(
        parsing.frame_size, "WIDTHxHEIGHT", "the size that frames arrive in; the model resizes them", _ENDS
    )
    frame_fit: str | None = option(
        parsing.one_of("frame fit", "stretch", "crop", "letterbox"),
        "stretch|crop|letterbox",
        "how a frame of other proportions is fitted",
        _ENDS,
        needs=("frame_size",),
    )
    frame_fill: int = option(
        parsing.grey, "0..255", "the grey of a letterbox's bars (default: 0)", _ENDS, default=0, needs=("frame_fit",)
    )
    mean: tuple[float, ...] = option(parsing.numbers, "R,G,B", "subtract this from each pixel", _ENDS, default=())
    std: tuple[float, ...] = option(
        parsing.numbers, "R,G,B", "then divide by this; 255 scales bytes to 0..1", _ENDS, default=()
    )
    bgr: bool = switch("frames arrive with the channels in reverse order", _ENDS)
    output_type: tuple[str, ...] = option(
        parsing.element_types, "TYPE", "uint8 for images and labels, or as --input-type", _ENDS, form=Form.LIST
    )
    output_range: tuple[float, float] | None = option(
        parsing.black_and_white, "0,1", "the floats that become 0 and 255", _ENDS
    )
    output_format: str = option(
        parsing.one_of("output format", "rgb", "rgba"),
        "rgba",
        "give uint8 images an opaque alpha channel",
        _ENDS,
        default="rgb",
    )
    rename: Mapping[str, str] = option(
        parsing.new_names, "OLD=NEW", "rename an input or an output; repeat for others", _ENDS, form=Form.PAIRS
    )

    stream: Mapping[str, int] = option(
        parsing.streamed_axes, "[NAME=]AXIS", "run chunk by chunk along this axis of an input", _LIVE, form=Form.BY_NAME
    )
    chunk: int | None = option(
        parsing.chunk, "FRAMES", "how many each call takes (default: the fewest that fit)", _LIVE, needs=("stream",)
    )

    memory_budget: int | str | None = option(
        parsing.memory_budget, "64MiB|BYTES|min", "split layers until the run fits", _MEMORY
    )
    max_shape: Mapping[str, tuple[int, ...]] = option(
        parsing.fixed_shapes,
        "[NAME=]1,3,2160,3840",
        "the largest size of a dynamic input that the budget has to hold for",
        _MEMORY,
        form=Form.BY_NAME,
        needs=("memory_budget",),
    )
    no_loops: bool = switch("unroll the bands, for a runtime that takes no Loop", _MEMORY, needs=("memory_budget",))
    max_extra_work: float | None = option(
        parsing.extra_work, "PERCENT", "the most that splitting may add (min: 25%)", _MEMORY, needs=("memory_budget",)
    )

    latency: bool = switch("do not time the result against the original", _SPEED, default=True)
    tune: bool = switch("time the passes' alternatives, and keep the fastest", _SPEED)
    tune_seconds: float = option(
        parsing.seconds, "S", "the time for that (default: 60)", _SPEED, default=60.0, needs=("tune",)
    )
    profile: bool = switch("time a stock session, by op and by layer", _SPEED, commands=("optimize", "inspect"))
    threads: int = option(
        parsing.threads,
        "N",
        "the threads to time with (default: 1)",
        _SPEED,
        default=1,
        commands=("optimize", "inspect"),
        needs=("profile", "tune", "latency"),
    )

    only: tuple[str, ...] | None = option(
        parsing.names, "P,...", "run only these", _PASSES, form=Form.LIST, default=None
    )
    skip: tuple[str, ...] = option(parsing.names, "P,...", "leave these out", _PASSES, form=Form.LIST)
    enable: tuple[str, ...] = option(parsing.names, "P,...", "run these as well", _PASSES, form=Form.LIST)
    options: Mapping[str, Mapping[str, Any]] = option(
        parsing.pass_options, "P.KEY=VALUE", "set an option of a pass", _PASSES, form=Form.SETTINGS, flag="--option"
    )

    ratio: tuple[float, ...] = option(
        parsing.shares, "1:2:1", "one share for each part", default=(), commands=("split",), is_required=True
    )
    axis: str = option(
        parsing.one_of("axis", "h", "w", "n", "cin", "cout"),
        "h|w|n|cin|cout",
        "what to cut along (default: h)",
        default="h",
        commands=("split",),
    )
    devices: tuple[str, ...] = option(
        parsing.names, "cpu,gpu,npu", "a name to tag each part with", form=Form.LIST, commands=("split",)
    )
    everywhere: bool = switch("split also the layers where that does not pay", commands=("split",))

    save: Path | None = option(parsing.path, "OUT.npz", "where the outputs go", commands=("run",))
    provider: Mapping[str, Any] = option(
        dict, "DEVICE=cuda", "the ONNX Runtime provider of a device", form=Form.PAIRS, commands=("run",)
    )
    device_threads: int = option(
        parsing.threads, "N", "the threads of each device (default: they share the cores)", default=0, commands=("run",)
    )

    measure_memory: bool = switch("measure a stock session in a fresh process", commands=("inspect",))
    run: bool = switch("do not run a quantized model on a stock session", default=True, commands=("inspect",))

    export: Path | None = option(
        parsing.path, "DIR", "write each partition as a model, with a manifest", commands=("partition",)
    )
    check: bool = switch("ask the real compiler (qnn, rknn, webgpu), and fail without it", commands=("partition",))
    compiler: bool = switch(
        "do not ask the target's compiler, although it is installed", default=True, commands=("optimize", "partition")
    )
    compiler_python: Path | None = option(
        parsing.path, "PYTHON", "for rknn: the Python that has rknn-toolkit2", commands=("optimize", "partition")
    )

    # Only Python can give these. `registry` is an `onnxfit.Registry`, and `progress` is told what is being done.
    registry: Any = field(default=None, metadata={"commands": _OPTIMIZE})
    progress: Callable[[str], None] = field(default=lambda _: None, metadata={"commands": ("optimize", "split")})


def rows(command: str) -> dict[str, Row]:
    """The options of a command that can be written as text, by keyword."""
    every = {entry.name: entry.metadata.get("row") for entry in fields(Options)}
    return {name: row for name, row in every.items() if row is not None and command in row.commands}


def keywords(command: str) -> list[str]:
    return [*rows(command), *(entry.name for entry in fields(Options) if command in entry.metadata.get("commands", ()))]


def parse(command: str, given: Mapping[str, Any]) -> Options:
    """Takes each option in any form that a user may write it in. None is the same as leaving it out."""
    table = rows(command)
    for name in given.keys() - keywords(command):
        raise TypeError(f"{command}() got an unexpected keyword argument '{name}'")
    stated = {name: value for name, value in given.items() if value is not None}
    clean = {name: parsed(name, table[name], value) if name in table else value for name, value in stated.items()}
    asked = {name for name, value in clean.items() if value not in ((), {}) and value is not False}
    on_by_default = {name for name, row in table.items() if row.form is Form.NO_SWITCH}
    asked |= on_by_default.difference(stated)
    for name, row in table.items():
        if row.is_required and name not in stated:
            raise UsageError(f"{command} needs {flag_of(name, row)}, such as {row.metavar}")
        if name in asked and row.needs and asked.isdisjoint(row.needs):
            needed = [flag_of(n, table[n]) for n in row.needs if n in table and n not in on_by_default]
            raise UsageError(f"{flag_of(name, row)} needs {' or '.join(needed)}")
    options = Options(**clean)
    if options.strict and not options.verify:
        raise UsageError("--strict demands a verified result, so leave out either it or --no-verify")
    return options


def parsed(name: str, row: Row, value: Any) -> Any:
    try:
        return row.parse(value)
    except (TypeError, ValueError, AttributeError, KeyError, OverflowError):
        raise UsageError(f"{value!r} is no value for {flag_of(name, row)}; it takes {row.metavar}") from None
