"""How a change says that it cannot be right."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import onnx_ir as ir

from onnxfit.errors import UnmetError
from onnxfit.graph import nodes


class RefusedError(UnmetError):
    """Names the node at fault. `reason` continues a sentence that starts with the node."""

    def __init__(self, node: ir.Node, reason: str) -> None:
        super().__init__(f"{nodes.named(node)} {reason}")


@contextmanager
def explained(change: str) -> Iterator[None]:
    """Says which change a node was refused for."""
    try:
        yield
    except RefusedError as error:
        raise UnmetError(f"{change} is not possible: {error}") from error
