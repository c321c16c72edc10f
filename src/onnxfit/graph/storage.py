"""Every place where a model holds a tensor, and the data files that those tensors lie in."""

from __future__ import annotations

from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir

from onnxfit.graph import nodes


class Slot(NamedTuple):
    """An initializer, or a tensor in an attribute. `put` stores another tensor in its place."""

    tensor: ir.TensorProtocol
    put: Callable[[ir.TensorProtocol], None]


def slots(model: ir.Model) -> list[Slot]:
    found: list[Slot] = []
    for function in model.functions.values():
        found += _in_attributes(function.attributes)
    for root in (model.graph, *(function.graph for function in model.functions.values())):
        for graph in nodes.graphs(root):
            found += (slot_of(value) for value in graph.initializers.values() if value.const_value is not None)
            for node in graph:
                found += _in_attributes(node.attributes)
    return found


def slot_of(initializer: ir.Value) -> Slot:
    assert initializer.const_value is not None
    return Slot(initializer.const_value, partial(setattr, initializer, "const_value"))


def _in_attributes(attributes: MutableMapping[str, ir.Attr]) -> Iterator[Slot]:
    """Copies of a model share their attributes, so one is replaced and never edited."""

    def put(name: str, index: int | None, tensor: ir.TensorProtocol) -> None:
        old = attributes[name]
        held = tensor if index is None else [*old.value[:index], tensor, *old.value[index + 1 :]]
        attributes[name] = ir.Attr(name, old.type, held, doc_string=old.doc_string)

    for attr in attributes.values():
        if attr.type is ir.AttributeType.TENSOR and attr.value is not None:
            yield Slot(attr.value, partial(put, attr.name, None))
        elif attr.type is ir.AttributeType.TENSORS and attr.value is not None:
            yield from (Slot(tensor, partial(put, attr.name, index)) for index, tensor in enumerate(attr.value))


@contextmanager
def swapped(replacements: list[tuple[Slot, ir.TensorProtocol]]) -> Iterator[None]:
    """Puts other tensors into these slots for the length of the block."""
    try:
        for slot, tensor in replacements:
            slot.put(tensor)
        yield
    finally:
        for slot, _ in replacements:
            slot.put(slot.tensor)


def data_files(model: ir.Model) -> set[Path]:
    paths = {slot.tensor.path for slot in slots(model) if isinstance(slot.tensor, ir.ExternalTensor)}
    return {Path(path).resolve() for path in paths}
