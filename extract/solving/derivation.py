"""The lightest way to derive each class, under some weights for the choices.

A derivation weighs as much as its heaviest path. A sum over the reads would pay for a shared value once per path to
it, which doubles with every residual block.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from heapq import heappop, heappush

from eqfuse.extract.solving.core import Core


@dataclass(frozen=True)
class Derivation:
    weights: Sequence[float]
    best: list[int]  # For each class, its lightest choice, or -1 if it cannot be built.
    depths: list[float]  # For each class, the weight of that derivation.
    places: list[int]  # For each class, a place in an order in which the best choices only read earlier classes.
    reach: list[float]  # For each choice, the weight of the lightest derivation that ends in it.


def derive(core: Core, weights: Sequence[float], banned: Collection[int] = ()) -> Derivation:
    """Knuth's generalisation of Dijkstra's algorithm."""
    stores, readers = core.stores, core.readers
    unsettled = core.class_count
    best = [-1] * core.class_count
    depths = [math.inf] * core.class_count
    places = [unsettled] * core.class_count
    reach = [math.inf] * len(weights)
    missing = [len(reads) for reads in core.reads]
    for choice in banned:
        missing[choice] = -1

    ready = [choice for choice, count in enumerate(missing) if not count]
    heap: list[tuple[float, int, int]] = []
    depth, place = 0.0, 0
    while True:
        for choice in ready:
            reach[choice] = total = depth + weights[choice]
            for stored in stores[choice]:
                if total < depths[stored]:
                    best[stored], depths[stored] = choice, total
                    heappush(heap, (total, place, stored))
        if not heap:
            return Derivation(weights, best, depths, places, reach)
        ready = []
        depth, _, current = heappop(heap)
        if places[current] == unsettled:
            places[current] = place
            place += 1
            for reader in readers[current]:
                missing[reader] -= 1
                if not missing[reader]:
                    ready.append(reader)


def heaviest_paths(core: Core, weights: Sequence[float]) -> list[float]:
    """For each choice, a weight that no solution which needs it stays under: the way up to it, and on to a root."""
    reach = derive(core, weights).reach
    paths = [math.inf] * len(weights)
    heights = [math.inf] * core.class_count
    heap = [(0.0, root) for root in core.roots]
    while heap:
        height, current = heappop(heap)
        if height > heights[current]:
            continue
        for choice in core.storers[current]:
            if paths[choice] == math.inf:
                paths[choice] = reach[choice] + height
                above = height + weights[choice]
                for read in core.reads[choice]:
                    if above < heights[read]:
                        heights[read] = above
                        heappush(heap, (above, read))
    return paths
