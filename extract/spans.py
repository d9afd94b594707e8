"""Span rows: sets of choices of which every solution holds at least one.

Take any set W of computed classes that holds a root. The first chosen kernel that stores a member of W reads none.
Here W is a class and its descendants, or the descendants of a weight, and the row says that the work of that class is
paid for in full, whichever kernel it is fused into. A row is valid whatever counts as a descendant.
"""

from array import array
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from eqfuse.extract.core import Core
from eqfuse.extract.lineage import Lineage
from eqfuse.extract.problem import expired

# Rows are given up where they would hold more entries than this, in all.
_ENTRIES = 1_000_000
_ENTRIES_PER_CHOICE = 24


@dataclass(frozen=True)
class Spans:
    """Row i holds `choices[starts[i]:starts[i + 1]]`. Rows near the inputs come first."""

    starts: NDArray[np.intp]
    choices: NDArray[np.int32]

    def ascend(self, costs: list[float]) -> tuple[float, list[float]]:
        """Charge each row, from the roots down, what all its choices can still pay: a bound, and the costs left."""
        left = np.array(costs)
        bound = 0.0
        for start, end in reversed(list(pairwise(self.starts.tolist()))):
            row = self.choices[start:end]
            charge = float(left[row].min())
            if charge:
                left[row] -= charge
                bound += charge
        return bound, left.tolist()


def find_spans(core: Core, lineage: Lineage, deadline: float | None) -> Spans:
    """The span rows of a core whose roots can be built, or none if the deadline passes."""
    parents, sources, groups = lineage.parents, lineage.sources, lineage.groups
    due, last_use = _timetable(core, groups)

    # Bit masks of rows. A class's mask is dropped after its last use, or a long chain would take quadratic memory.
    ancestors = [0] * core.class_count
    source_rows: dict[int, int] = {}
    row_count = rooted = abandoned = 0
    roots = set(core.roots)
    rows, choices = array("i"), array("i")
    allowance = _ENTRIES
    for group, ready, finished in zip(groups, due, last_use, strict=True):
        if expired(deadline):
            rooted = 0
            break
        mask = 0
        for member in group:
            for parent in parents[member]:
                mask |= ancestors[parent]
            for source in sources[member]:
                if source not in source_rows:
                    source_rows[source] = row_count
                    row_count += 1
                mask |= 1 << source_rows[source]
        mask |= 1 << row_count
        row_count += 1
        for member in group:
            ancestors[member] = mask
        if not roots.isdisjoint(group):
            rooted |= mask

        for choice in ready:
            before = abandoned
            for read in core.reads[choice]:
                before |= ancestors[read]
            after = before
            for stored in core.stores[choice]:
                after |= ancestors[stored]
            entered = after ^ before
            count = entered.bit_count()
            allowance += _ENTRIES_PER_CHOICE
            if count > allowance:
                abandoned |= entered
                continue
            allowance -= count
            choices.extend([choice] * count)
            while entered:
                row = entered.bit_length() - 1
                rows.append(row)
                entered ^= 1 << row
        for member in finished:
            ancestors[member] = 0

    valid = np.frombuffer((rooted & ~abandoned).to_bytes(row_count // 8 + 1, "little"), np.uint8)
    return _distinct(np.array(rows, np.int32), np.array(choices, np.int32), np.unpackbits(valid, bitorder="little"))


def _timetable(core: Core, groups: list[list[int]]) -> tuple[list[list[int]], list[list[int]]]:
    """For each group, the choices whose classes are all known by then, and the classes not looked at afterwards."""
    step_of = [0] * core.class_count
    for step, group in enumerate(groups):
        for member in group:
            step_of[member] = step
    due: list[list[int]] = [[] for _ in groups]
    steps = [max(map(step_of.__getitem__, s + r)) if s else 0 for s, r in zip(core.stores, core.reads, strict=True)]
    for choice, step in enumerate(steps):
        if core.stores[choice]:
            due[step].append(choice)
    last_use: list[list[int]] = [[] for _ in groups]
    for each in range(core.class_count):
        uses = map(steps.__getitem__, core.storers[each] + core.readers[each])
        last_use[max(uses, default=step_of[each])].append(each)
    return due, last_use


def _distinct(rows: NDArray[np.int32], choices: NDArray[np.int32], valid: NDArray[np.uint8]) -> Spans:
    """Gather the entries of the valid rows, and keep one of each set of equal rows."""
    kept = valid[rows].astype(bool)
    rows, choices = rows[kept], choices[kept]
    order = np.argsort(rows, kind="stable")
    rows, choices = rows[order], choices[order]
    edges = [*np.flatnonzero(np.diff(rows, prepend=-1)).tolist(), len(rows)]
    distinct = dict.fromkeys(choices[start:end].tobytes() for start, end in pairwise(edges))
    starts = np.cumsum([0, *(len(row) // choices.itemsize for row in distinct)])
    return Spans(starts, np.frombuffer(b"".join(distinct), np.int32))
