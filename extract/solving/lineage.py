"""What each class descends from, for the purpose of span rows.

That some choice of a class reads a value does not make it a descendant. A query that can be cut out of one wide product
with the key and the value has nothing to do with their weights, and a shape that can be taken from a late tensor is not
late. Counting those lets unrelated kernels fill a row. So a class only descends from values whose sources it needs
however it is computed.
"""

from dataclasses import dataclass
from functools import reduce
from heapq import heapify, heappop, heappush
from operator import or_

from eqfuse.extract.problem import Problem, expired
from eqfuse.extract.solving.components import components
from eqfuse.extract.solving.core import Core
from eqfuse.extract.solving.derivation import Derivation, derive

_LARGEST_GROUP = 64
_MASK_BITS = 2**29  # For all classes together. Beyond that, sources share bits, which only weakens rows.


@dataclass(frozen=True)
class Lineage:
    parents: list[set[int]]  # For each class, the computed classes that it directly descends from.
    sources: list[set[int]]  # Likewise, the weights and inputs.
    groups: list[list[int]]  # Classes that descend from each other, ancestors first.


def find_lineage(problem: Problem, core: Core, derivation: Derivation, deadline: float | None) -> Lineage:
    width = _MASK_BITS // max(core.class_count, 1)
    known = dict.fromkeys(source for sources in problem.given.values() for source in sources)
    places = {source: place % width for place, source in enumerate(known)}
    needs = _needed_sources(problem, core, places, derivation, deadline)
    # A folded weight that some plan does without says nothing about the work that is left.
    essential = reduce(or_, (needs[root] for root in core.roots), 0)

    parents, sources = [], []
    for narrow, needed in zip(core.narrow_storers, needs, strict=True):
        foreign = essential & ~needed
        parents.append({parent for parent in core.read_by(narrow) if not needs[parent] & foreign})
        reads = set[int]().union(*(problem.choices[core.origins[choice]].reads for choice in narrow))
        offered = {source for read in reads for source in problem.given.get(read, ())}
        sources.append({source for source in offered if not foreign >> places[source] & 1})

    everything = [*core.roots, *range(core.class_count)]
    groups = list(components(everything, parents))
    if tangled := [member for group in groups if len(group) > _LARGEST_GROUP for member in group]:
        # The classes of a cycle share one row. That suits a value and its transpose, but not half of the graph.
        levels = derive(core, [1.0] * len(core.costs)).depths
        for member in tangled:
            parents[member] = {parent for parent in parents[member] if levels[parent] < levels[member]}
        groups = list(components(everything, parents))
    return Lineage(parents, sources, groups)


def _needed_sources(
    problem: Problem, core: Core, places: dict[int, int], derivation: Derivation, deadline: float | None
) -> list[int]:
    """For each class, the sources that every way of building it reads. The masks shrink to the greatest fixed point."""
    needs = [-1] * core.class_count
    masks = {each: reduce(or_, (1 << places[s] for s in sources), 0) for each, sources in problem.given.items()}
    masks.update(dict.fromkeys(core.classes, -1))
    reads = [problem.choices[origin].reads for origin in core.origins]
    children: list[list[int]] = [[] for _ in needs]
    for child, parents in enumerate(core.parents):
        for parent in parents:
            children[parent].append(child)

    # Each group settles before the next, in sweeps from its inputs up.
    pending = [(core.ranks[each], 0, derivation.places[each], each) for group in core.groups for each in group]
    queued = {each for *_, each in pending}
    heapify(pending)
    while pending and not expired(deadline):
        _, sweep, place, current = heappop(pending)
        queued.remove(current)
        common = needs[current]
        for way in set(map(reads.__getitem__, core.storers[current])):
            mask = 0
            for read in way:
                mask |= masks[read]
            common &= mask
        if common != needs[current]:
            needs[current] = masks[core.classes[current]] = common
            for child in children[current]:
                if child not in queued:
                    queued.add(child)
                    later = derivation.places[child]
                    heappush(pending, (core.ranks[child], sweep + (later <= place), later, child))
    return needs
