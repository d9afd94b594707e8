"""Finding entry rows that a solution of the program violates, whether it is integral or not.

If a class c of a set S is stored, some chosen kernel enters S: it stores a member and reads none. A cycle breaks this
rule. So does a fractional solution in which two half-chosen ways to c share one half-stored value.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

from eqfuse.extract.components import components
from eqfuse.extract.core import Core

_VIOLATION = 1e-2
_GROWTH = 24  # The most classes that a set grows to, in search of a violation.
_FILLING = 300  # The most unused classes that are looked at to strengthen a row.

Cut = tuple[set[int], int]  # S and c.


def violated_cuts(core: Core, values: Mapping[int, float]) -> list[Cut]:
    """`values` holds each x above 0. For an integral solution, the list is empty only if there is no cycle."""
    support = _Support(core, values)
    parents = defaultdict(set, {stored: core.read_by(choices) for stored, choices in support.storers.items()})
    cuts = []
    covered: set[int] = set()
    for group in components(list(support.storers), parents):
        fullest = max(group, key=support.amount)
        if len(group) > 1 and support.inflow(set(group)) < support.amount(fullest) - _VIOLATION:
            cuts.append((set(group), fullest))
        for member in group:
            if len(support.storers[member]) > 1 and member not in covered and (inside := support.grow(member)):
                cuts.append((inside, member))
                covered |= inside
    return [(support.fill(inside), needed) for inside, needed in cuts]


class _Support:
    """The choices that a solution uses at least in part."""

    def __init__(self, core: Core, values: Mapping[int, float]) -> None:
        self.core = core
        self.values = values
        self.storers: defaultdict[int, list[int]] = defaultdict(list)
        for choice in values:
            for stored in core.stores[choice]:
                self.storers[stored].append(choice)

    def amount(self, stored: int) -> float:
        return sum(self.values[choice] for choice in self.storers[stored])

    def inflow(self, inside: set[int]) -> float:
        touching = {choice for member in inside for choice in self.storers[member]}
        return sum(self.values[choice] for choice in touching if inside.isdisjoint(self.core.reads[choice]))

    def grow(self, needed: int) -> set[int] | None:
        """Grow a set backward from a class, always by the read that leaves least inflow, until too little is left."""
        reads, values = self.core.reads, self.values
        inside = {needed}
        entering = dict.fromkeys(self.storers[needed])
        enough = self.amount(needed) - _VIOLATION
        while len(inside) < _GROWTH:
            change: defaultdict[int, float] = defaultdict(float)
            for choice in entering:
                for read in reads[choice]:
                    change[read] -= values[choice]
            if not change:
                return None
            for read in change:
                for choice in self.storers[read]:
                    if choice not in entering and inside.isdisjoint(reads[choice]):
                        change[read] += values[choice]
            inside.add(added := min(change, key=lambda read: round(change[read], 6)))
            entering = {each: None for each in (*entering, *self.storers[added]) if inside.isdisjoint(reads[each])}
            if sum(values[choice] for choice in entering) < enough:
                return inside
        return None

    def fill(self, inside: set[int]) -> set[int]:
        """Add the unused classes that lie between members. The next solution would go round the row through them."""
        core = self.core

        def unused(neighbours: Callable[[int], Iterable[int]]) -> set[int]:
            found: set[int] = set()
            pending = sorted(inside)
            for current in pending:
                if len(found) > _FILLING:
                    break
                fresh = {each for each in neighbours(current) if not self.storers.get(each)} - found
                found |= fresh
                pending += fresh
            return found

        before = unused(lambda current: core.read_by(core.storers[current]))
        children = defaultdict(list)
        for each in before:
            for parent in core.read_by(core.narrow_storers[each]):
                children[parent].append(each)
        return inside | unused(children.__getitem__)
