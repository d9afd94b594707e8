"""Cost-aware greedy fusion of one operator graph: merge the two kernels that save the most, until no two save anything.

Its kernels join the candidates of extraction. With those of the baselines, they are the only ones with several roots.
"""

import heapq
import itertools
from collections.abc import Collection, Iterable, Iterator

from eqfuse.egraph.kernels import MOST_MEMBERS, Price, Target
from eqfuse.egraph.terms import Node
from eqfuse.extract.operator_graph import OperatorGraph
from eqfuse.extract.partition import Group, Partition

_SIBLINGS = 8  # readers of one buffer, on each side in program order, that a kernel is tried with


def merge_greedily(
    graph: OperatorGraph, target: Target, start: Iterable[Collection[Node]] = ()
) -> list[frozenset[Node]]:
    """The merged groups. It begins with those of `start` that are legal and do not overlap an earlier one."""
    merger = _Merger(graph, target)
    for nodes in start:
        merger.adopt(nodes)
    return merger.run()


def sharing_pairs(graph: OperatorGraph) -> Iterator[tuple[Node, Node]]:
    """The fusable operators that share a buffer: its producer and a reader, or two readers."""
    for buffer, readers in graph.readers.items():
        pairs = [(graph.maker[buffer], reader) for reader in readers if buffer in graph.maker]
        if buffer.const is None and not buffer.on_host:
            pairs += [(a, b) for i, a in enumerate(readers) for b in readers[i + 1 : i + 1 + _SIBLINGS]]
        yield from ((a, b) for a, b in pairs if a.kind.fuses and b.kind.fuses)


class _Merger:
    def __init__(self, graph: OperatorGraph, target: Target) -> None:
        self._graph, self._target = graph, target
        self._partition = Partition(graph)
        self._cost = {group: graph.steps[node].price.cost for node, group in self._partition.group_of.items()}
        self._partners: dict[Node, set[Node]] = {node: set() for node in graph.operators}
        for a, b in sharing_pairs(graph):
            self._partners[a].add(b)
            self._partners[b].add(a)
        self._offers: list[tuple[float, int, Group, Group, float]] = []
        self._serials = itertools.count()

    def adopt(self, nodes: Collection[Node]) -> None:
        group_of = self._partition.group_of
        parts = [group_of[node] for node in nodes if node in group_of and len(group_of[node].nodes) == 1]
        if len(parts) > 1:
            price = self._target.price(self._graph.kernel([node for part in parts for node in part.nodes]))
            if isinstance(price, Price) and (merged := self._partition.merge(parts)):
                self._cost[merged] = price.cost

    def run(self) -> list[frozenset[Node]]:
        partition = self._partition
        for group in partition.groups:
            self._offer(group, [other for other in self._neighbours(group) if other.rank > group.rank])
        while self._offers:
            _, _, a, b, cost = heapq.heappop(self._offers)
            if partition.holds(a) and partition.holds(b) and (merged := partition.merge([a, b])):
                self._cost[merged] = cost
                self._offer(merged, self._neighbours(merged))
        return [group.nodes for group in partition.groups]

    def _neighbours(self, group: Group) -> list[Group]:
        found = {self._partition.group_of[partner] for node in group.nodes for partner in self._partners[node]}
        return sorted(found - {group}, key=lambda other: other.rank)

    def _offer(self, group: Group, others: Iterable[Group]) -> None:
        for other in others:
            if len(group.nodes) + len(other.nodes) > MOST_MEMBERS:
                continue
            price = self._target.price(self._graph.kernel(group.nodes | other.nodes))
            if isinstance(price, Price) and (gain := self._cost[group] + self._cost[other] - price.cost) > 0:
                heapq.heappush(self._offers, (-gain, next(self._serials), group, other, price.cost))
