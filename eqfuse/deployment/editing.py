"""Replacing one node of a model by several, under names that clash with none."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, DTypeLike

from eqfuse.backends.naming import Names


class Editor:
    def __init__(self, model: ir.Model) -> None:
        nodes = list(model.graph.all_nodes())
        given = (value for graph in model.graphs() for value in (*graph.inputs, *graph.initializers.values()))
        self._values = Names(value.name for value in (*given, *(value for node in nodes for value in node.outputs)))
        self._nodes = Names(node.name for node in nodes)

    def value(self, stem: str) -> ir.Value:
        return ir.Value(name=self._values.claim([], stem))

    def insert(self, place: ir.Node, nodes: Sequence[ir.Node]) -> None:
        """Put `nodes` just before `place`."""
        for node in nodes:
            node.name = self._nodes.claim([], f"{place.name}_{node.op_type}")
        _graph_of(place).insert_before(place, nodes)

    def add(self, place: ir.Node, op_type: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        result = self.value(f"{place.outputs[0].name}_{op_type}")
        self.insert(place, [ir.node(op_type, inputs, attributes, outputs=[result])])
        return result

    def constant(self, place: ir.Node, elements: ArrayLike, dtype: DTypeLike | None = None) -> ir.Value:
        value = self.value(f"{place.name}_const")
        value.const_value = tensor = ir.tensor(np.asarray(elements, dtype), name=value.name)
        value.dtype, value.shape = tensor.dtype, ir.Shape(tensor.shape.numpy())
        _graph_of(place).register_initializer(value)
        return value

    def replace(self, node: ir.Node, result: ir.Value, heir: ir.Node | None = None) -> None:
        """Remove `node`. `result`, which is new, takes over from its output, and `heir` or its producer the name."""
        old = node.outputs[0]
        if result.producer() is None and old.is_graph_output():
            result = self.add(node, "Identity", result)
        if (heir := heir or result.producer()) is not None:
            heir.name, heir.doc_string = node.name, node.doc_string
            heir.metadata_props.update(node.metadata_props)
        result.name, result.doc_string = old.name, old.doc_string
        result.type, result.shape = old.type or result.type, old.shape or result.shape
        old.replace_all_uses_with(result, replace_graph_outputs=True)
        _graph_of(node).remove(node, safe=True)


def _graph_of(node: ir.Node) -> ir.Graph:
    if not isinstance(node.graph, ir.Graph):
        raise ValueError(f"{node.name} belongs to no graph")
    return node.graph
