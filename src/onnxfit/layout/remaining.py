"""Says why each remaining Transpose is there."""

from __future__ import annotations

from onnxfit.analysis import measures
from onnxfit.graph import nodes, values
from onnxfit.layout.transforms import Transposes
from onnxfit.layout.vertices import Captured, Demand, Place, Read, Returned, Site, Vertices, Written
from onnxfit.ops import permutations
from onnxfit.ops.permutations import Perm
from onnxfit.report import RemainingTranspose
from onnxfit.rewrite.optimizer import Context

_LONGEST_SEARCH = 40


def transposes(context: Context) -> list[RemainingTranspose]:
    vertices = Vertices(Transposes(), context)
    found = []
    for node in nodes.walk(context.model.graph):
        if node.graph is None or (perm := vertices.transform.change_made_by(node)) is None:
            continue
        if measures.is_tied_weight(node.outputs[0]):
            continue
        source = Place(nodes.required(node), node.graph)
        result = Place(node.outputs[0], node.graph)
        size = vertices.transform.weight(perm, source.value) * vertices.runs(node.graph)
        above = _blocker(vertices, source, perm, upstream=True)
        below = _blocker(vertices, result, permutations.inverse(perm), upstream=False)
        exact = values.static_shape(result.value) is not None
        found.append(RemainingTranspose(nodes.label(node), list(perm), size, exact, above, below))
    return sorted(found, key=lambda entry: -entry.bytes)


def _blocker(vertices: Vertices[Perm], start: Place, perm: Perm, upstream: bool) -> str:
    """The nearest op that has no other form or would pay for it; else the last one that the search met."""
    queue = [Demand(start, perm)]
    seen = {start}
    last: Site = Written(start)
    for place, change in queue:
        for last in [Written(place)] if upstream else _readers(place):
            vertex = vertices.at(last, change)
            if vertex is None or vertex.cost > 0 or len(seen) > _LONGEST_SEARCH:
                return _describe(last)
            onward = [demand for site, demand in vertex.ports.items() if isinstance(site, Written) != upstream]
            queue += [demand for demand in onward if demand.place not in seen]
            seen.update(demand.place for demand in onward)
    return _describe(last)


def _readers(place: Place) -> list[Site]:
    value, graph = place
    sites: list[Site] = [Read(node, index) for node, index in value.uses() if node.graph is graph]
    sites += [
        Captured(Place(value, n.graph)) for n in value.consumers() if n.graph is not None and n.graph is not graph
    ]
    return sites + [Returned(graph, index) for index, output in enumerate(graph.outputs) if output is value]


def _describe(site: Site) -> str:
    if isinstance(site, Returned):
        return f"output {site.graph.outputs[site.index].name}"
    if isinstance(site, Captured):
        return f"subgraph {site.inner.graph.name}"
    node = site.node if isinstance(site, Read) else site.place.value.producer()
    if node is not None:
        return f"{node.op_type} {nodes.label(node)}"
    assert isinstance(site, Written)
    return f"{'weight' if values.is_constant(site.place.value) else 'input'} {site.place.value.name}"
