"""Whose work an e-node does.

A rewritten node's `sources` name every node of the match, which is too coarse to say whether two of them share a
kernel: swapping a Conv and a pool does not fuse them, whereas folding a scale into the Conv does.
"""

from eqfuse.egraph.kernels import Kernel
from eqfuse.egraph.operators import Kind
from eqfuse.egraph.terms import Node


class Work:
    def __init__(self) -> None:
        self._known: dict[Node, frozenset[str]] = {}

    def of_kernel(self, kernel: Kernel) -> frozenset[str]:
        return frozenset().union(*map(self.of, kernel.nodes))

    def of(self, node: Node) -> frozenset[str]:
        """Names of the model's nodes. A matched node's work goes to built ones of its operator, else to new ones."""
        if node.derivation is None:
            return frozenset(node.sources)
        if node not in self._known:
            matched, built = node.derivation.matched, node.derivation.built
            before, after = {old.name for old in matched}, {new.name for new in built}
            working = {new.name for new in built if new.kind is not Kind.VIEW} or after
            heirs = working - before or working
            mine = [old for old in matched if old.name == node.name or (old.name not in after and node.name in heirs)]
            merged = set(node.sources).difference(*(old.sources for old in matched))
            self._known[node] = frozenset(merged).union(*map(self.of, mine))
        return self._known[node]
