"""Finding the cycle rows that a solution of the program violates, whether it is integral or not."""

from collections import defaultdict
from collections.abc import Mapping

from eqfuse.extract.components import components
from eqfuse.extract.core import Core

_VIOLATION = 1e-3


def violated_cycles(core: Core, values: Mapping[int, float]) -> list[tuple[list[int], int]]:
    """Pairs (S, c) where less enters the set S than is stored of its class c. `values` holds each x above 0.

    For an integral solution, the list is empty only if there is no cycle.
    """
    storers = defaultdict(list)
    for choice in values:
        for stored in core.stores[choice]:
            storers[stored].append(choice)
    parents = defaultdict(set, {stored: core.read_by(choices) for stored, choices in storers.items()})

    found = []
    for group in components(list(storers), parents):
        if len(group) == 1:
            continue
        inside = set(group)
        touching = {choice for member in group for choice in storers[member]}
        entering = sum(values[choice] for choice in touching if inside.isdisjoint(core.reads[choice]))
        amount, member = max((sum(values[choice] for choice in storers[member]), member) for member in group)
        if amount > entering + _VIOLATION:
            found.append((group, member))
    return found
