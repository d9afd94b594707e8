"""Rows for e-graphs so tangled that span rows say little, by the landmark-cut heuristic of automated planning.

Each row takes a pass over the whole problem, so this is far slower than finding spans.
"""

from eqfuse.extract.problem import expired
from eqfuse.extract.solving.core import Core
from eqfuse.extract.solving.derivation import derive
from eqfuse.extract.solving.program import Cut

_VISITS = 8_000_000  # Of choices, over all passes. Not a time, so that two runs give the same rows.


def find_landmarks(core: Core, deadline: float | None) -> tuple[list[Cut], float, list[float]]:
    """Rows, the lower bound that they give, and what is left of each cost after paying for it."""
    left = list(core.costs)
    cuts: list[Cut] = []
    bound = 0.0
    while len(cuts) * len(left) < _VISITS and not expired(deadline):
        derivation = derive(core, left)
        deepest = max(core.roots, key=derivation.places.__getitem__)
        if not derivation.depths[deepest]:
            break
        # Grow a set back from the root, through the deepest read of each choice that would enter it for free.
        inside = {deepest}
        pending = [deepest]
        for member in pending:
            for choice in core.storers[member]:
                if not left[choice] and inside.isdisjoint(core.reads[choice]):
                    pending.append(max(core.reads[choice], key=derivation.places.__getitem__))
                    inside.add(pending[-1])
        row = {choice for member in inside for choice in core.storers[member] if inside.isdisjoint(core.reads[choice])}
        charge = min(left[choice] for choice in row)
        for choice in row:
            left[choice] -= charge
        bound += charge
        cuts.append(Cut(sorted(row), None))
    return cuts, bound, left
