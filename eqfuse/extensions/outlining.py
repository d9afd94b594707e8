"""Outlining: some nodes of a model become one call of a local function."""

import itertools
from collections.abc import Hashable, Iterable, Sequence

import onnx_ir as ir

from eqfuse.backends.emit_functions import FIRST_IR_VERSION
from eqfuse.backends.naming import Names
from eqfuse.extensions.dataflow import made_by, read_by, subgraphs_of, values_of


class Outliner:
    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._functions: dict[Hashable, ir.Function] = {}

    def outline(
        self,
        nodes: Sequence[ir.Node],
        results: Sequence[ir.Value],
        spellings: Iterable[tuple[str, str]],
        attrs: Sequence[ir.Attr],
    ) -> ir.Node:
        """Replace `nodes` by a call that gives `results`. It may stand too early: sort the graph afterwards.

        Equal bodies share a function. A new one takes the first free domain and name among `spellings`.
        """
        graph, members, made = nodes[0].graph, set(nodes), set(made_by(nodes))
        assert graph is not None
        arguments = [value for value in read_by(nodes) if value not in made]
        ordered = [node for node in graph if node in members]
        function = self._function(_body(arguments, ordered, results), spellings, attrs)
        call = ir.Node(function.domain, function.name, arguments, attrs, num_outputs=len(results))
        for inner in (inner for node in nodes for body in subgraphs_of(node) for inner in body):
            inner.resize_inputs(0)  # or it would still count as a reader of what it captured
        ir.convenience.replace_nodes_and_values(graph, ordered[-1], ordered, [call], results, call.outputs)
        return call

    def _function(self, body: ir.Graph, spellings: Iterable[tuple[str, str]], attrs: Sequence[ir.Attr]) -> ir.Function:
        model, spellings = self._model, iter(spellings)
        wanted = next(spellings)
        key = (
            wanted,
            tuple(ir.serde.serialize_node(node).SerializeToString() for node in body),
            tuple(value.name for value in body.outputs),
            tuple((attr.name, attr.type) for attr in attrs),
        )
        if key not in self._functions:
            taken = {(function.domain, function.name) for function in model.functions.values()}
            domain, name = next(pair for pair in itertools.chain([wanted], spellings) if pair not in taken)
            used = {"", *(node.domain for node in body.all_nodes())}
            body.opset_imports.update({d: version for d, version in model.opset_imports.items() if d in used})
            declared = [ir.Attr(attr.name, attr.type, None) for attr in attrs]
            function = self._functions[key] = ir.Function(domain, name, graph=body, attributes=declared)
            model.functions[function.identifier()] = function
            model.opset_imports.setdefault(domain, 1)
        return self._functions[key]


def allow_functions(model: ir.Model) -> None:
    """Raise the IR version to one that has local functions."""
    if model.ir_version < 4:  # where an initializer had to be an input too; later, that makes it a mere default
        model.graph.inputs[:] = [value for value in model.graph.inputs if value.const_value is None]
    model.ir_version = max(model.ir_version, FIRST_IR_VERSION)


def _body(arguments: Sequence[ir.Value], nodes: Sequence[ir.Node], results: Sequence[ir.Value]) -> ir.Graph:
    """A copy without the names and types of this one place."""
    body = ir.GraphView(arguments, results, nodes=nodes).clone()
    names = Names(value.name for node in body for graph in subgraphs_of(node) for value in values_of(graph))
    for value in values_of(body):
        value.type = value.shape = value.const_value = value.doc_string = None
        value.metadata_props.clear()
    for value in body.inputs:
        value.name = names.claim([], "in")
    for node, source in zip(body, nodes, strict=True):
        node.name = node.doc_string = None
        node.metadata_props.clear()
        for value, original in zip(node.outputs, source.outputs, strict=True):
            value.name = names.claim([], "t") if original.name else ""
    return body
