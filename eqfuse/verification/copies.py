"""Working copies of a model, which share its weights, so that verification never edits what it is given."""

from collections.abc import Iterable, Iterator
from graphlib import TopologicalSorter

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass


def editable_copy(model: ir.Model) -> ir.Model:
    """A copy with sorted nodes and inlined functions. A malformed model raises ValueError or RuntimeError."""
    graph = model.graph
    view = ir.GraphView(
        graph.inputs,
        graph.outputs,
        nodes=_sorted_nodes(graph),
        initializers=list(graph.initializers.values()),
        opset_imports=dict(graph.opset_imports),
        name=graph.name,
    )
    functions = [function.clone() for function in model.functions.values()]
    copy = ir.Model(view.clone(), ir_version=model.ir_version, functions=functions)
    if functions:
        InlinePass()(copy)
    return copy


def exposing(model: ir.Model, names: Iterable[str]) -> ir.Model:
    """A copy that also returns the named values of the main graph."""
    copy = editable_copy(model)
    values = {value.name: value for node in copy.graph for value in node.outputs if not value.is_graph_output()}
    for name in names:
        if name in values:
            values[name].type = values[name].shape = None  # onnxruntime infers them, and annotations may be stale.
            copy.graph.outputs.append(values[name])
    return copy


def names_leading_to(model: ir.Model, output: str) -> list[str]:
    """The values of the main graph that an output is computed from, itself included, in the order of computation."""
    needed = {value for value in model.graph.outputs if value.name == output}
    nodes = _sorted_nodes(model.graph)
    for node in reversed(nodes):
        if needed.intersection(node.outputs):
            needed.update(values_read(node))
    return [value.name for node in nodes for value in node.outputs if value.name and value in needed]


def values_read(node: ir.Node) -> Iterator[ir.Value]:
    """A node's inputs and whatever its subgraphs read."""
    readers = [node]
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH and not attribute.is_ref():
            readers.extend(attribute.as_graph().all_nodes())
    return (value for reader in readers for value in reader.inputs if value is not None)


def _sorted_nodes(graph: ir.Graph) -> list[ir.Node]:
    producers = {
        node: [source for value in values_read(node) if (source := value.producer()) and source.graph is graph]
        for node in graph
    }
    position = {node: index for index, node in enumerate(producers)}
    if all(position[source] < position[node] for node in producers for source in producers[node]):
        return list(producers)
    return list(TopologicalSorter(producers).static_order())
