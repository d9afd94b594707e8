"""Building a solution bottom-up, by the cheapest derivation of each class."""

import math
from collections.abc import Collection, Sequence
from heapq import heappop, heappush

from eqfuse.extract.core import Core
from eqfuse.extract.problem import expired

_ATTEMPTS = 6


def derive(core: Core, weights: Sequence[float], banned: Collection[int] = ()) -> tuple[list[int], list[float]]:
    """For each class, the choice (or -1) that makes its heaviest path lightest, and the weight of that path.

    A sum over the reads would pay for a shared value once per path to it, which doubles with every residual block.
    Classes are settled after what they read, so following these choices never leads round a cycle.
    """
    ranks, stores, readers = core.ranks, core.stores, core.readers
    best = [-1] * core.class_count
    depths = [math.inf] * core.class_count
    settled = [False] * core.class_count
    below = [0.0] * len(weights)
    missing = [len(reads) for reads in core.reads]
    for choice in banned:
        missing[choice] = -1
    ready = [choice for choice, count in enumerate(missing) if not count]
    heap: list[tuple[int, float, int]] = []
    while True:
        for choice in ready:
            depth = below[choice] + weights[choice]
            for stored in stores[choice]:
                if settled[stored] or depth > depths[stored]:
                    continue
                if depth < depths[stored] or best[stored] < 0:
                    best[stored], depths[stored] = choice, depth
                    heappush(heap, (ranks[stored], depth, stored))
                elif len(stores[choice]) < len(stores[best[stored]]):
                    best[stored] = choice
        if not heap:
            return best, depths
        ready = []
        _, depth, current = heappop(heap)
        if not settled[current]:
            settled[current] = True
            for reader in readers[current]:
                if depth > below[reader]:
                    below[reader] = depth
                missing[reader] -= 1
                if not missing[reader]:
                    ready.append(reader)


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


def construct(
    core: Core, weights: Sequence[float], best: Sequence[int], deadline: float | None, attempts: float = _ATTEMPTS
) -> list[int] | None:
    """A valid solution, starting from the derivation `best` under these weights.

    Two derivations may store the same class. Settling that is an exact cover problem, so this backtracks: with
    unlimited attempts and time, None means that there is no solution.
    """
    banned: frozenset[int] = frozenset()
    untried: list[frozenset[int]] = []
    seen = {banned}
    while True:
        chosen = collect(core, best)
        if chosen is not None:
            clashes = _clashes(core, chosen)
            if not clashes:
                return chosen
            # Every solution lacks one of the first pair. Before that, guess that the wider choice always wins.
            wide, narrow = clashes[0]
            for more in ({wide}, {narrow}, {loser for _, loser in clashes}, _rivals(core, clashes)):
                if (option := banned | more) not in seen:
                    seen.add(option)
                    untried.append(option)
        attempts -= 1
        if not untried or attempts <= 0 or expired(deadline):
            return None
        banned = untried.pop()
        best, _ = derive(core, weights, banned)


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


def _rivals(core: Core, clashes: list[tuple[int, int]]) -> set[int]:
    winners = {winner for winner, _ in clashes}
    return {rival for winner in winners for stored in core.stores[winner] for rival in core.storers[stored]} - winners


def heaviest_paths(core: Core, weights: Sequence[float]) -> list[float]:
    """For each choice, a weight that no solution which needs it stays under: the way up to it, and on to a root."""
    _, depths = derive(core, weights)
    paths = [math.inf] * len(weights)
    heights = [math.inf] * core.class_count
    heap = [(0.0, root) for root in core.roots]
    while heap:
        height, current = heappop(heap)
        if height > heights[current]:
            continue
        for choice in core.storers[current]:
            if paths[choice] == math.inf:
                above = height + weights[choice]
                paths[choice] = above + max(map(depths.__getitem__, core.reads[choice]), default=0.0)
                for read in core.reads[choice]:
                    if above < heights[read]:
                        heights[read] = above
                        heappush(heap, (above, read))
    return paths
