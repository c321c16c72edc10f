"""What has to hold of a model between any two edits."""

from onnxfit.graph import nodes, values


def faults(model):
    """Each way in which the model breaks an invariant."""
    members = set(nodes.walk(model.graph))
    yield from _graph_faults(model.graph, set(), set(), members)


def _graph_faults(graph, outer, names, members, is_known=True):
    visible = set(outer)

    def define(value, must_be_unique=True):
        if value.name and value.name in names and must_be_unique:
            yield f"the name '{value.name}' is used twice"
        names.add(value.name)
        visible.add(value)
        if value.graph is not graph:
            yield f"'{value.name}' does not know its graph"
        if any(reader not in members for reader in value.consumers()):
            yield f"'{value.name}' is read by a node that is not in the model"

    for name, value in graph.initializers.items():
        if name != value.name or value.const_value is None:
            yield f"initializer '{name}' has another name or no data"
        elif values.is_constant(value) and values.dims(value) not in (None, value.const_value.shape.numpy()):
            yield f"the dims of initializer '{name}' are not its tensor's"
    for value in dict.fromkeys([*graph.inputs, *graph.initializers.values()]):
        yield from define(value, is_known)
    for node in graph:
        for value in nodes.present(node):
            if value not in visible:
                yield f"{node.op_type} '{node.name}' reads '{value.name}' before it is written"
        for body in nodes.bodies(node):  # an unknown op finds its body's inputs and outputs by their names
            yield from _graph_faults(body, visible, names, members, is_known=bool(node.version))
        for value in node.outputs:
            yield from define(value, is_known)
    for value in graph.outputs:
        if value not in visible:
            yield f"nothing writes the output '{value.name}'"
