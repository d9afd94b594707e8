"""Transposes.

T(T(x)) = T(x)
T(x)    = view(x)        where only axes of size 1 move
"""

from eqfuse.egraph import sizes
from eqfuse.egraph.graph import EGraph
from eqfuse.egraph.ops import Transpose
from eqfuse.egraph.patterns import variables
from eqfuse.egraph.rules import Perm, rule
from eqfuse.egraph.terms import Value
from eqfuse.rewrites.permutations import compose, keeps_order, transpose

x, p, q = variables("x p q")


@rule(Transpose(Transpose(x, perm=p), perm=q))
def merge_transposes(x: Value, p: Perm, q: Perm) -> Value:
    """Two Transposes are one, or none."""
    return transpose(x, compose(p, q))


@rule(Transpose(x, perm=p))
def transpose_as_view(x: Value, p: Perm, root: Value, graph: EGraph) -> Value | None:
    """A Transpose that moves only axes of size 1 is a view."""
    return sizes.reshape(graph, x, root.shape) if keeps_order(x.shape, p) and not root.on_host else None
