"""The best solution and the best lower bound that a search has so far."""

import math
from collections.abc import Iterable
from functools import cached_property

from eqfuse.extract.problem import NoSolutionError, Problem, Solution, price, schedule

TOLERANCE = 1e-9  # A solution is optimal if no other is cheaper by this share of its cost.
_ROUNDING = 1e-12  # What floating-point sums may have added to a bound, as a share of it.


class Incumbent:
    """Whatever is offered here is checked against the original problem."""

    def __init__(self, problem: Problem, starts: Iterable[Iterable[int]]) -> None:
        self.problem = problem
        self.chosen: tuple[int, ...] | None = None
        self.cost = math.inf
        self.size = 0
        self.bound = 0.0
        for start in starts:
            self.offer(start)

    def offer(self, chosen: Iterable[int]) -> None:
        ordered = schedule(self.problem, chosen)
        cost, size = price(self.problem, ordered)
        if self.chosen is None or (cost, size) < (self.cost, self.size):
            self.chosen, self.cost, self.size = ordered, cost, size

    def raise_bound(self, bound: float) -> None:
        if self.unit and 0 < bound < math.inf:
            bound = math.ceil(bound * (1 - _ROUNDING) / self.unit - 1e-6) * self.unit
        self.bound = max(self.bound, bound)

    @cached_property
    def unit(self) -> float:
        """What every cost is a whole multiple of, or 0 if they are not all integers."""
        costs = {float(choice.cost) for choice in self.problem.choices}
        return float(math.gcd(*map(int, costs))) if all(cost.is_integer() for cost in costs) else 0.0

    @property
    def margin(self) -> float:
        """A bound within this distance of the cost proves it optimal."""
        return max(0.99 * self.unit, TOLERANCE * self.cost)

    @property
    def proved(self) -> bool:
        return self.chosen is not None and self.cost - self.bound <= self.margin

    def solution(self, timed_out: bool) -> Solution:
        if self.chosen is None:
            if timed_out:
                raise NoSolutionError("No solution was found in the time allowed; allow more.")
            raise NoSolutionError("No acyclic set of choices stores every root and no class twice.")
        if self.proved:
            return Solution(self.chosen, self.cost, self.cost, optimal=True)
        return Solution(self.chosen, self.cost, self.bound, optimal=False, limits_hit=("time",) if timed_out else ())
