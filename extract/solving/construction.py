"""Turning a derivation into a solution, in which no class is stored twice."""

from collections.abc import Sequence
from heapq import heapify, heappop, heappush

from eqfuse.extract.problem import expired
from eqfuse.extract.solving.components import components
from eqfuse.extract.solving.core import Core
from eqfuse.extract.solving.derivation import Derivation, derive


def construct(core: Core, derivation: Derivation, deadline: float | None, attempts: float = 4) -> list[int] | None:
    """A valid solution that follows the derivation as far as it can.

    Choices with several stores make this an exact cover problem, so it may have to backtrack. With unlimited attempts
    and time, None means that there is no solution.
    """
    banned: frozenset[int] = frozenset()
    untried: list[frozenset[int]] = []
    seen = {banned}
    while True:
        if (chosen := collect(core, derivation.best)) is not None:
            clashes = _clashes(core, chosen)
            if not clashes:
                return chosen
            if (chosen := _sidestep(core, derivation)) is not None:
                return chosen
            # Every solution lacks one of the first pair. Before that, try to settle all clashes at one stroke.
            wide, narrow = clashes[0]
            guesses = [{loser for _, loser in clashes}, _rivals(core, {winner for winner, _ in clashes})]
            for more in ({wide}, {narrow}, *guesses, *([] if banned else [_avoidable(core)])):
                if (option := banned | more) not in seen:
                    seen.add(option)
                    untried.append(option)
        attempts -= 1
        if not untried or attempts <= 0 or expired(deadline):
            return None
        banned = untried.pop()
        derivation = derive(core, derivation.weights, banned)


def collect(core: Core, best: Sequence[int]) -> list[int] | None:
    """The choices that the roots need if each class takes its `best` one, or None if a needed class has none."""
    chosen: dict[int, None] = {}
    pending = list(core.roots)
    while pending:
        choice = best[pending.pop()]
        if choice < 0:
            return None
        if choice not in chosen:
            chosen[choice] = None
            pending += core.reads[choice]
    return list(chosen)


def _sidestep(core: Core, derivation: Derivation) -> list[int] | None:
    """From the roots down, give each class that is not stored yet its lightest choice that clashes with none so far."""
    places = derivation.places
    owners = [-1] * core.class_count
    chosen = []
    heap = [(-places[root], root) for root in core.roots]
    heapify(heap)
    while heap:
        _, current = heappop(heap)
        if owners[current] >= 0:
            continue
        for choice in sorted(core.storers[current], key=derivation.reach.__getitem__):
            grounded = all(places[read] < places[current] for read in core.reads[choice])
            if grounded and all(owners[stored] < 0 for stored in core.stores[choice]):
                break
        else:
            return None
        chosen.append(choice)
        for stored in core.stores[choice]:
            owners[stored] = choice
        for read in core.reads[choice]:
            heappush(heap, (-places[read], read))

    # An extra store comes later than its place in the order, which may close a cycle.
    suppliers = {choice: [owners[read] for read in core.reads[choice]] for choice in chosen}
    cyclic = any(len(group) > 1 or group[0] in suppliers[group[0]] for group in components(chosen, suppliers))
    return None if cyclic else chosen


def _clashes(core: Core, chosen: list[int]) -> list[tuple[int, int]]:
    """Pairs of choices that store the same class, the one with more stores first."""
    owners: dict[int, int] = {}
    clashes = []
    for choice in sorted(chosen, key=lambda choice: -len(core.stores[choice])):
        taken = [owners[stored] for stored in core.stores[choice] if stored in owners]
        if taken:
            clashes.append((taken[0], choice))
        else:
            owners.update(dict.fromkeys(core.stores[choice], choice))
    return clashes


def _rivals(core: Core, winners: set[int]) -> set[int]:
    return {rival for winner in winners for stored in core.stores[winner] for rival in core.storers[stored]} - winners


def _avoidable(core: Core) -> set[int]:
    """The choices that store several classes, all of which some choice with fewer stores offers too."""
    fewest = core.fewest_stores
    return {choice for choice, stores in enumerate(core.stores) if all(fewest[each] < len(stores) for each in stores)}
