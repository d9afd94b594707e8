"""Cost-aware greedy fusion of one operator graph: merge the two kernels that save the most, until no two save anything.

Its plan is extraction's first incumbent. Its kernels join the candidates, and are the only ones with several roots.
"""

import heapq
import itertools
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field

from eqfuse.egraph.kernels import MOST_MEMBERS, Kernel, Step, Target
from eqfuse.egraph.operators import Kind
from eqfuse.egraph.terms import Node, Value

_SIBLINGS = 8  # readers of one buffer, on each side in program order, that a kernel is tried with


@dataclass(eq=False)
class _Group:
    nodes: frozenset[Node]  # without the views that link them
    step: Step
    rank: int  # its place in a topological order of the groups
    producers: set["_Group"] = field(default_factory=set)
    consumers: set["_Group"] = field(default_factory=set)


class OperatorGraph:
    """A program of one node a kernel, with its views contracted: a view is its input's buffer."""

    def __init__(self, singles: Sequence[Step], outputs: Collection[Value]) -> None:
        self.steps = {step.kernel.nodes[0]: step for step in singles}
        self.position = {node: i for i, node in enumerate(self.steps)}
        self.maker = {value: node for node, step in self.steps.items() for value in step.kernel.stores}
        self.views = {node for node in self.steps if node.kind is Kind.VIEW}
        self.outputs = outputs
        self.buffer: dict[Value, Value] = {}
        self.readers: dict[Value, list[Node]] = {}
        for node in self.steps:
            if node in self.views:
                self.buffer[node.output] = self.buffer_of(node.inputs[0])
            else:
                for value in dict.fromkeys(self.reads(node)):
                    self.readers.setdefault(value, []).append(node)
        self._pinned = {self.buffer_of(value) for value in outputs}
        self._pinned.update(self.buffer_of(value) for view in self.views for value in view.operands[1:])

    def buffer_of(self, value: Value) -> Value:
        return self.buffer.get(value, value)

    def reads(self, node: Node) -> list[Value]:
        return [self.buffer_of(value) for value in node.operands]

    def waits_for(self, node: Node) -> set[Node]:
        """The operators that must run before `node`: those of its buffers, and of its views' shapes."""
        found, pending = set(), list(node.operands)
        while pending:
            maker = self.maker.get(pending.pop())
            if maker in self.views:
                pending += maker.operands
            elif maker is not None:
                found.add(maker)
        return found

    def kernel(self, nodes: Collection[Node]) -> Kernel:
        """The kernel of these operators and the views between them, storing all that is read elsewhere."""
        members = set(nodes)
        for value in (value for node in nodes for value in node.operands):
            if self.maker.get(self.buffer_of(value)) in nodes:
                while value in self.buffer:
                    members.add(self.maker[value])
                    value = self.maker[value].inputs[0]
        ordered = sorted(members, key=self.position.__getitem__)
        stores = [
            value
            for node in ordered
            if node in nodes
            for value in self.steps[node].kernel.stores
            if value in self._pinned or any(reader not in nodes for reader in self.readers.get(value, ()))
        ]
        return Kernel.of(ordered, stores)

    def with_views(self, steps: Sequence[Step]) -> list[Step]:
        """`steps` and the views that they and the outputs read."""
        views: dict[Node, Step] = {}
        pending = [*sorted(self.outputs, key=lambda v: v.id), *(v for step in steps for v in step.kernel.inputs)]
        while pending:
            maker = self.maker.get(pending.pop())
            if maker in self.views and maker not in views:
                views[maker] = self.steps[maker]
                pending += maker.operands
        return [*steps, *views.values()]


def merge_greedily(
    graph: OperatorGraph, target: Target, legal: Callable[[Kernel], Step | None], deadline: float | None = None
) -> list[Step]:
    """The merged plan's steps, in no particular order."""
    return _Merger(graph, target, legal).run(deadline)


class _Merger:
    def __init__(self, graph: OperatorGraph, target: Target, legal: Callable[[Kernel], Step | None]) -> None:
        self._graph, self._target, self._legal = graph, target, legal
        operators = [node for node in graph.steps if node not in graph.views]
        self._group_of = {node: _Group(frozenset([node]), graph.steps[node], i) for i, node in enumerate(operators)}
        self._partners: dict[Node, set[Node]] = {node: set() for node in operators}
        for node, group in self._group_of.items():
            for producer in graph.waits_for(node):
                group.producers.add(self._group_of[producer])
                self._group_of[producer].consumers.add(group)
        for buffer, readers in graph.readers.items():
            pairs = [(graph.maker[buffer], reader) for reader in readers if buffer in graph.maker]
            if buffer.const is None and not buffer.on_host:
                pairs += [(a, b) for i, a in enumerate(readers) for b in readers[i + 1 : i + 1 + _SIBLINGS]]
            for a, b in pairs:
                if a.kind.fuses and b.kind.fuses:
                    self._partners[a].add(b)
                    self._partners[b].add(a)
        self._offers: list[tuple[float, int, _Group, _Group, Step]] = []
        self._serials = itertools.count()

    def run(self, deadline: float | None) -> list[Step]:
        def in_time() -> bool:
            return deadline is None or time.monotonic() < deadline

        for group in itertools.takewhile(lambda _: in_time(), list(self._group_of.values())):
            self._offer(group, [other for other in self._neighbours(group) if other.rank > group.rank])
        while self._offers and in_time():
            _, _, a, b, step = heapq.heappop(self._offers)
            if self._is_alive(a) and self._is_alive(b) and (merged := self._merge(a, b, step)):
                self._offer(merged, self._neighbours(merged))
        return self._graph.with_views([group.step for group in dict.fromkeys(self._group_of.values())])

    def _is_alive(self, group: _Group) -> bool:
        return self._group_of[next(iter(group.nodes))] is group

    def _neighbours(self, group: _Group) -> list[_Group]:
        found = {self._group_of[partner] for node in group.nodes for partner in self._partners[node]}
        return sorted(found - {group}, key=lambda other: other.rank)

    def _offer(self, group: _Group, others: Iterable[_Group]) -> None:
        for other in others:
            if len(group.nodes) + len(other.nodes) > MOST_MEMBERS:
                continue
            kernel = self._graph.kernel(group.nodes | other.nodes)
            if self._target.may_grow(kernel) and (step := self._legal(kernel)):
                gain = group.step.price.cost + other.step.price.cost - step.price.cost
                if gain > 0:
                    heapq.heappush(self._offers, (-gain, next(self._serials), group, other, step))

    def _merge(self, a: _Group, b: _Group, step: Step) -> _Group | None:
        """Join two groups and mend the order between them (Pearce and Kelly), unless a third lies on a path."""
        first, last = sorted((a, b), key=lambda group: group.rank)
        after = _reach(first.consumers - {last}, lambda g: g.consumers, lambda g: g.rank <= last.rank)
        if last in after:
            return None
        before = _reach(last.producers - {first}, lambda g: g.producers, lambda g: g.rank > first.rank)
        merged = _Group(a.nodes | b.nodes, step, 0)
        merged.producers = (a.producers | b.producers) - {a, b}
        merged.consumers = (a.consumers | b.consumers) - {a, b}
        for group in merged.producers:
            group.consumers = (group.consumers - {a, b}) | {merged}
        for group in merged.consumers:
            group.producers = (group.producers - {a, b}) | {merged}
        ranks = sorted(group.rank for group in (*before, a, b, *after))
        del ranks[len(before)]
        for group, rank in zip((*before, merged, *after), ranks, strict=True):
            group.rank = rank
        self._group_of.update(dict.fromkeys(merged.nodes, merged))
        return merged


def _reach(
    start: Iterable[_Group], edges: Callable[[_Group], Iterable[_Group]], within: Callable[[_Group], bool]
) -> list[_Group]:
    found: set[_Group] = set()
    pending = list(start)
    while pending:
        if (group := pending.pop()) not in found and within(group):
            found.add(group)
            pending += edges(group)
    return sorted(found, key=lambda group: group.rank)
