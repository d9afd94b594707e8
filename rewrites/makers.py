"""Looking further up the e-graph than a pattern can."""

from eqfuse.egraph.building import node_of
from eqfuse.egraph.graph import EGraph
from eqfuse.egraph.terms import Node, Value


def first_maker(graph: EGraph, value: Value) -> Node | None:
    """The oldest node that computes `value`, which is the model's if it has one. These never form a cycle."""
    value = graph.find(value)
    return None if graph.is_given(value) else min(value.nodes, key=lambda node: node.id, default=None)


def is_first_maker(graph: EGraph, node: Node) -> bool:
    return first_maker(graph, node.output) is node


def typed_as(result: Value, root: Value) -> Value:
    """A newly built `result` that equals `root`, under `root`'s type: inference names each unknown size anew."""
    [node] = result.nodes
    return node_of(node.op, node.inputs, [root.type]).output
