"""The integer problem that extraction solves, and the check that every answer passes."""

import math
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from eqfuse.egraph.errors import EqfuseError


class NoSolutionError(EqfuseError):
    """The problem has no valid solution, or none was found before the deadline."""


class InvalidSolutionError(EqfuseError):
    """Choices that were offered as a solution are not one."""


@dataclass(frozen=True, slots=True)
class Choice:
    """A kernel: it reads some classes and stores others. `cost` is at least 0, and `size` only breaks ties."""

    cost: float
    stores: tuple[int, ...]
    reads: tuple[int, ...]
    size: int = 0


@dataclass(frozen=True)
class Problem:
    """Find the cheapest acyclic choices that store the roots and all that they read, and no class twice.

    `given` holds the classes that are there for free. Each maps to the original weights and inputs that it descends
    from, itself included. These ids tighten the lower bound and never change the optimum.
    """

    choices: Sequence[Choice]
    roots: tuple[int, ...]
    given: Mapping[int, tuple[int, ...]] = field(default_factory=dict)


@dataclass(frozen=True)
class Solution:
    """`chosen` indexes the problem's choices, in an order in which they can run. The roots need each of them."""

    chosen: tuple[int, ...]
    cost: float
    lower_bound: float
    optimal: bool
    limits_hit: tuple[str, ...] = ()


def expired(deadline: float | None) -> bool:
    """Whether `time.monotonic()` has reached the deadline."""
    return deadline is not None and time.monotonic() >= deadline


def price(problem: Problem, chosen: Sequence[int]) -> tuple[float, int]:
    """The total cost and size, which order solutions. The sum does not depend on the order of its terms."""
    choices = [problem.choices[index] for index in chosen]
    return math.fsum(choice.cost for choice in choices), sum(choice.size for choice in choices)


def schedule(problem: Problem, chosen: Iterable[int]) -> tuple[int, ...]:
    """Check a solution, and return the choices that the roots need in an order in which they can run.

    This shares no code with the search, so a fault there cannot pass as an answer.
    """
    stored_by: dict[int, int] = {}
    for index in chosen:
        for stored in problem.choices[index].stores:
            if stored_by.setdefault(stored, index) != index:
                raise InvalidSolutionError(f"Choices {stored_by[stored]} and {index} both store class {stored}.")

    def suppliers(classes: Sequence[int]) -> list[tuple[int, bool]]:
        try:
            return [(stored_by[wanted], False) for wanted in reversed(classes) if wanted not in problem.given]
        except KeyError as missing:
            raise InvalidSolutionError(f"Class {missing} is needed, but no choice stores it.") from None

    entered: set[int] = set()
    order: dict[int, None] = {}
    stack = suppliers(problem.roots)
    while stack:
        index, supplied = stack.pop()
        if supplied:
            order[index] = None
        elif index not in entered:
            entered.add(index)
            stack.append((index, True))
            stack += suppliers(problem.choices[index].reads)
        elif index not in order:
            raise InvalidSolutionError(f"Choice {index} depends on itself.")
    return tuple(order)
