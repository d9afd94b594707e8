"""Putting a replacement ahead of its rivals: a user's wins ties, and a forced one removes them."""

import heapq
from collections.abc import Collection, Iterable, Sequence

from eqfuse.egraph.graph import EGraph
from eqfuse.egraph.terms import Node, Value

Replacement = tuple[Sequence[Node], Sequence[Node], Sequence[Value]]
"""The nodes that a rule matched, those that it built, and the classes that both compute."""


def rivals(replacements: Iterable[Replacement]) -> set[Node]:
    """The nodes that were replaced, and every other way to compute a class for which a replacement was built."""
    replaced: set[Node] = set()
    others: set[Node] = set()
    made: set[Node] = set()
    for matched, built, roots in replacements:
        made.update(built)
        for root in roots:
            replaced.update(node for node in matched if root in node.outputs and node not in built)
            if any(root in node.outputs for node in built):
                others.update(root.nodes)
    return replaced | (others - made)


def retire(graph: EGraph, unwanted: Collection[Node]) -> None:
    """Remove these nodes, except where a class could not be computed without one.

    The model's own nodes may then no longer form a program, so `graph.stand_ins` is given one that is closest to it.
    """
    makers: dict[Value, Node] = {}
    missing: dict[Node, int] = {}
    waiting: dict[Value, list[Node]] = {}
    ready: list[tuple[bool, int]] = []  # an unwanted node is taken only when no other can run
    for node in graph.nodes.values():
        operands = {value for value in node.operands if not graph.is_given(value)}
        missing[node] = len(operands)
        for value in operands:
            waiting.setdefault(value, []).append(node)
        if not operands:
            heapq.heappush(ready, (node in unwanted, node.id))
    while ready:
        node = graph.nodes[heapq.heappop(ready)[1]]
        for value in node.outputs:
            if value not in makers and not graph.is_given(value):
                makers[value] = node
                for reader in waiting.get(value, ()):
                    missing[reader] -= 1
                    if not missing[reader]:
                        heapq.heappush(ready, (reader in unwanted, reader.id))
    needed = set(makers.values())
    graph.remove([node for node in graph.nodes.values() if node in unwanted and node not in needed])
    graph.stand_ins = makers
