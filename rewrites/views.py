"""Views: the same elements in the same order, under another shape.

view(view(x)) = view(x)
"""

from eqfuse.egraph import sizes
from eqfuse.egraph.building import node_of
from eqfuse.egraph.contents import content_of
from eqfuse.egraph.graph import EGraph
from eqfuse.egraph.operators import Kind
from eqfuse.egraph.patterns import Call, Pattern, any_of, rest, variables
from eqfuse.egraph.rules import rule
from eqfuse.egraph.terms import Node, Value

x, inner = variables("x inner")


def view(operand: Pattern) -> Call:
    """Any view of `operand`."""
    return any_of(where=lambda operator: operator.kind is Kind.VIEW)(operand, rest())


@rule(view(view(x).bound(inner)))
def merge_views(x: Value, inner: Value, root: Value, node: Node, graph: EGraph) -> Value | None:
    """Two views in a row are one."""
    if root.on_host or inner is x or inner is root:
        return None
    if node.name == "Reshape" and content_of(node.inputs[1]) is None:
        # Without `allowzero`, an unknown operand may copy sizes from the inner view.
        return node_of(node.op, (x, node.inputs[1]), [root.type]).output if node["allowzero"] else None
    return sizes.reshape(graph, x, root.shape)
