"""The integer program of a core.

There is a binary x(k) for each choice and a(c) for each class, which is 1 if the class is forced.

    store rows   the sum of x over the choices that store c            =  a(c)
    read rows    the sum of x over the choices that store c and read d <= a(d)
    span rows    the sum of x over a span                              >= 1
    cycle rows   the sum of x over the choices that enter a set S      >= a(c), for a class c of S

A choice enters S if it stores a member and reads none.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from eqfuse.extract.core import Core
from eqfuse.extract.highs import Floats, Model
from eqfuse.extract.spans import Spans

Mask = NDArray[np.bool_]
Indices = NDArray[np.integer]


@dataclass(frozen=True)
class Restriction:
    """The program over some of the choices, and which columns and rows of the whole it has."""

    model: Model
    columns: Mask
    rows: Mask


class Program:
    """A sparse matrix as triples, sorted by row. The choices' columns come before the classes'."""

    def __init__(self, core: Core, spans: Spans) -> None:
        self.core = core
        self.width = len(core.costs)
        self.lower = np.zeros(self.width + core.class_count)
        self.lower[[self.width + forced for forced in core.forced]] = 1
        self.rows: Indices = np.empty(0, np.int32)
        self.columns: Indices = np.empty(0, np.int32)
        self.entries: Floats = np.empty(0)
        self.row_lower: Floats = np.empty(0)
        self._cycle_rows: set[tuple[frozenset[int], int]] = set()

        storer, stored = _pairs(core.stores)
        self._add(stored, storer, +1, np.arange(core.class_count))
        self._add_read_rows(storer, stored)
        self._first_span = len(self.row_lower)
        span_count = len(spans.starts) - 1
        self._add(np.repeat(np.arange(span_count), np.diff(spans.starts)), spans.choices, +1, span_count)

    def forbid(self, cycles: Sequence[tuple[Collection[int], int]]) -> bool:
        """Add the cycle row of each pair (S, c). Returns whether any is new."""
        entering, classes = [], []
        for members, needed in cycles:
            inside = frozenset(members)
            if (inside, needed) not in self._cycle_rows:
                self._cycle_rows.add((inside, needed))
                storers = {choice for member in inside for choice in self.core.storers[member]}
                entering.append(sorted(choice for choice in storers if inside.isdisjoint(self.core.reads[choice])))
                classes.append(needed)
        if classes:
            self._add(*_pairs(entering), +1, np.array(classes))
        return bool(classes)

    def restrict(self, choices: Mask, costs: Floats) -> Restriction:
        """The linear program in which all other choices are 0."""
        columns = np.concatenate([choices, np.ones(self.core.class_count, bool)])
        present = columns[self.columns]
        rows = np.bincount(self.rows[present], minlength=len(self.row_lower)) > 1
        rows[: self.core.class_count] = rows[self._first_span :] = True  # Only a read row without choices says nothing.
        present &= rows[self.rows]
        row_upper = np.full(len(rows), math.inf)
        row_upper[: self.core.class_count] = 0
        model = Model(
            costs=np.concatenate([costs[choices], np.zeros(self.core.class_count)]),
            lower=self.lower[columns],
            row_lower=self.row_lower[rows],
            row_upper=row_upper[rows],
            starts=np.searchsorted(self.rows[present], np.flatnonzero(rows)).astype(np.int32),
            columns=(np.cumsum(columns, dtype=np.int32) - 1)[self.columns[present]],
            entries=self.entries[present],
            integral=False,
            start=None,
            options={},
        )
        return Restriction(model, columns, rows)

    def point(self, chosen: Sequence[int]) -> Floats:
        """A solution as values of all the columns."""
        values = np.zeros(len(self.lower))
        values[list(chosen)] = 1
        values[[self.width + stored for choice in chosen for stored in self.core.stores[choice]]] = 1
        return values

    def lagrangian(self, costs: Floats, duals: Floats, columns: Mask) -> tuple[float, Floats]:
        """A lower bound and the choices' reduced costs. They hold for any duals, however inexact the solver was.

        A solution with a choice of positive reduced cost exceeds the bound by at least that much.
        """
        duals = np.concatenate([duals[: self.core.class_count], np.maximum(duals[self.core.class_count :], 0)])
        reduced = -np.bincount(self.columns, self.entries * duals[self.rows], len(self.lower))
        reduced[: self.width] += costs
        terms = np.concatenate([duals * self.row_lower, np.minimum(reduced, reduced * self.lower)[columns]])
        return math.fsum(terms[terms != 0]), reduced[: self.width]

    def _add_read_rows(self, storer: Indices, stored: Indices) -> None:
        reader, read = _pairs(self.core.reads)
        optional = self.lower[self.width + read] == 0
        reader, read = reader[optional], read[optional]
        # Pair each read of a choice with each of its stores.
        first = np.searchsorted(storer, reader)
        counts = np.searchsorted(storer, reader, side="right") - first
        places = np.repeat(first - np.cumsum(counts) + counts, counts) + np.arange(counts.sum())
        keys, rows = np.unique(stored[places] * self.core.class_count + np.repeat(read, counts), return_inverse=True)
        self._add(rows, storer[places], -1, keys % self.core.class_count)

    def _add(self, rows: Indices, choices: Indices, sign: int, against: Indices | int) -> None:
        """Append rows that weigh a sum of choices against one class each, or a number of rows that weigh it against 1."""
        entries = np.full(len(rows), float(sign))
        if isinstance(against, int):
            row_lower = np.ones(against)
        else:
            row_lower = np.zeros(len(against))
            rows = np.concatenate([rows, np.arange(len(against))])
            choices = np.concatenate([choices, self.width + against])
            entries = np.concatenate([entries, np.full(len(against), -float(sign))])
        order = np.argsort(rows, kind="stable")
        self.rows = np.concatenate([self.rows, rows[order] + len(self.row_lower)], dtype=np.int32)
        self.columns = np.concatenate([self.columns, choices[order]], dtype=np.int32)
        self.entries = np.concatenate([self.entries, entries[order]])
        self.row_lower = np.concatenate([self.row_lower, row_lower])


def _pairs(lists: Sequence[Sequence[int]]) -> tuple[Indices, Indices]:
    """For every item of every list, the index of the list and the item."""
    lengths = np.fromiter(map(len, lists), np.int64, len(lists))
    return np.repeat(np.arange(len(lists)), lengths), np.fromiter(chain.from_iterable(lists), np.int64)
