"""Writes each part of a placement as a model of its own, with a manifest of how they connect."""

from __future__ import annotations

import json
import re
from pathlib import Path

import onnx_ir as ir

from onnxfit import files
from onnxfit.errors import UnmetError, UsageError
from onnxfit.graph import nodes, save, values
from onnxfit.runtime.manifest import NAME as MANIFEST
from onnxfit.runtime.manifest import Manifest, ManifestStep
from onnxfit.targets.partitioning import Part, Placement

_LONGEST_DEVICE_NAME = 40


def export(model: ir.Model, placement: Placement, folder: Path, inputs: files.InputFiles) -> list[str]:
    """Returns the names of the files."""
    outputs = placement.outputs()
    if outputs:  # a weight that the model returns has no node to write it
        outputs[-1] += [value for value in model.graph.outputs if values.is_constant(value)]
    parts = [(part, written) for part, written in zip(placement.parts, outputs) if written]
    names = [_file_name(index, part) for index, (part, _) in enumerate(parts)]
    for name in (MANIFEST, *names):
        files.check_is_no_input(folder / name, inputs)
    _check_manifest_is_ours(folder / MANIFEST)
    order = {node: position for position, node in enumerate(model.graph)}
    pieces = [_extract(model, part, written, order) for part, written in parts]
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot create the folder {folder}: {error.strerror}") from error
    steps = [
        ManifestStep(name, part.device, *_ends(piece.graph)) for name, (part, _), piece in zip(names, parts, pieces)
    ]
    with files.staged(folder, MANIFEST) as staging:
        for name, piece in zip(names, pieces):
            save.write(piece, staging / name)
        (staging / MANIFEST).write_text(Manifest(*_ends(model.graph), steps).text(), encoding="utf-8")
    return [*names, MANIFEST]


def _ends(graph: ir.Graph) -> tuple[list[str], list[str]]:
    return list(map(values.name, nodes.fed_inputs(graph))), list(map(values.name, graph.outputs))


def _file_name(index: int, part: Part) -> str:
    device = re.sub(r"[^A-Za-z0-9_-]+", "_", part.device)
    return f"{index:02}_{device[:_LONGEST_DEVICE_NAME]}.onnx"


def _check_manifest_is_ours(path: Path) -> None:
    """Many tools write a file of that name."""
    if not path.is_file():
        return
    try:
        held = json.loads(path.read_bytes())
    except ValueError:
        held = None
    if not isinstance(held, dict) or not held.keys() >= {"format_version", "inputs", "outputs", "steps"}:
        raise UsageError(f"exporting would overwrite {path}, which onnxfit did not write; choose another folder")


def _extract(model: ir.Model, part: Part, outputs: list[ir.Value], order: dict[ir.Node, int]) -> ir.Model:
    inputs = part.inputs()
    stored = [value for value in dict.fromkeys((*part.constants, *inputs, *outputs)) if value.is_initializer()]
    members = sorted(part.nodes, key=order.__getitem__)
    view = ir.GraphView(inputs, outputs, nodes=members, initializers=stored, opset_imports=dict(model.opset_imports))
    graph = view.clone()
    graph.name = f"{model.graph.name or 'model'}_{part.device}"
    for value in (*graph.inputs, *graph.outputs):
        if value.type is None:
            raise UnmetError(f"cannot cut at '{value.name}': an unknown op writes it, and the model gives it no type")
        if (known := values.dims(value)) is not None:
            declared = (
                value.shape if value.shape is not None and len(value.shape) == len(known) else [None] * len(known)
            )
            value.shape = ir.Shape([dim if isinstance(dim, int) else name for dim, name in zip(known, declared)])
    return ir.Model(
        graph, ir_version=model.ir_version, producer_name="onnxfit", functions=list(model.functions.values())
    )
