"""Disjoint groups of operators that stay free of cycles as they merge."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field

from eqfuse.egraph.terms import Node
from eqfuse.extract.operator_graph import OperatorGraph


@dataclass(eq=False)
class Group:
    nodes: frozenset[Node]  # without the views that link them
    rank: int  # its place in a topological order of the groups
    producers: set["Group"] = field(default_factory=set)
    consumers: set["Group"] = field(default_factory=set)


class Partition:
    """Each operator starts in a group of its own."""

    def __init__(self, graph: OperatorGraph) -> None:
        self.group_of = {node: Group(frozenset([node]), i) for i, node in enumerate(graph.operators)}
        for node, group in self.group_of.items():
            for producer in graph.waits_for(node):
                group.producers.add(self.group_of[producer])
                self.group_of[producer].consumers.add(group)

    @property
    def groups(self) -> list[Group]:
        return list(dict.fromkeys(self.group_of.values()))

    def holds(self, group: Group) -> bool:
        """False once it has been merged into another."""
        return self.group_of[next(iter(group.nodes))] is group

    def merge(self, parts: Collection[Group]) -> Group | None:
        """Join groups and mend the order between them (Pearce and Kelly), unless another lies on a path among them."""
        parts = set(parts)
        merged = Group(frozenset().union(*(part.nodes for part in parts)), 0)
        merged.producers = {group for part in parts for group in part.producers} - parts
        merged.consumers = {group for part in parts for group in part.consumers} - parts
        first, last = min(part.rank for part in parts), max(part.rank for part in parts)
        after = _reach(merged.consumers, lambda group: group.consumers, lambda group: group.rank <= last)
        if not parts.isdisjoint(after):
            return None
        before = _reach(merged.producers, lambda group: group.producers, lambda group: group.rank > first)
        for group in merged.producers:
            group.consumers -= parts
            group.consumers.add(merged)
        for group in merged.consumers:
            group.producers -= parts
            group.producers.add(merged)
        ranks = sorted(group.rank for group in (*before, *parts, *after))
        del ranks[len(before) : len(before) + len(parts) - 1]
        for group, rank in zip((*before, merged, *after), ranks, strict=True):
            group.rank = rank
        self.group_of.update(dict.fromkeys(merged.nodes, merged))
        return merged


def _reach(
    start: Iterable[Group], edges: Callable[[Group], Iterable[Group]], within: Callable[[Group], bool]
) -> list[Group]:
    found: set[Group] = set()
    pending = list(start)
    while pending:
        if (group := pending.pop()) not in found and within(group):
            found.add(group)
            pending += edges(group)
    return sorted(found, key=lambda group: group.rank)
