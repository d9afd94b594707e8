"""Exact extraction: relax, discard choices by reduced cost, and solve what is left with HiGHS."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from eqfuse.extract.cycles import violated_cycles
from eqfuse.extract.derivation import construct, derive
from eqfuse.extract.greedy import Groundwork, search_greedily
from eqfuse.extract.highs import Floats, Outcome
from eqfuse.extract.improvement import improve
from eqfuse.extract.incumbent import TOLERANCE, Incumbent
from eqfuse.extract.problem import Problem, Solution, expired
from eqfuse.extract.program import Mask, Program, Restriction
from eqfuse.extract.solver import Solver

_SCALED_COST = 2.0**20  # What the incumbent costs in the solver, whose absolute tolerances are near 1e-6.
_ZERO = 1e-6
_CUT_ROUNDS = 30
_FIRST_CHOICES = 2_000


def exact(problem: Problem, starts: Iterable[Sequence[int]] = (), deadline: float | None = None) -> Solution:
    """The cheapest solution, or the best one found by `deadline`, which is a value of `time.monotonic()`.

    It is never worse than `greedy` or any of `starts`. `limits_hit` names "time", or "solver" if HiGHS failed.
    """
    incumbent = Incumbent(problem, starts)
    groundwork = search_greedily(incumbent, deadline)
    if groundwork is not None and not incumbent.proved:
        with Solver(deadline) as solver:
            _Search(incumbent, groundwork, solver, deadline).run()
    solution = incumbent.solution(expired(deadline))
    if solution.optimal or solution.limits_hit:
        return solution
    return Solution(solution.chosen, solution.cost, solution.lower_bound, optimal=False, limits_hit=("solver",))


class _Search:
    def __init__(self, incumbent: Incumbent, groundwork: Groundwork, solver: Solver, deadline: float | None) -> None:
        self.incumbent = incumbent
        self.solver = solver
        self.deadline = deadline
        self.core = groundwork.core
        self.chosen = groundwork.chosen
        self.program = Program(self.core, groundwork.spans)
        self.costs = np.array(self.core.costs)
        # No solution that holds a choice costs less than its floor.
        self.floors = self.costs.copy()

    def run(self) -> None:
        if self._relax():
            self._close_gap()

    def _relax(self) -> bool:
        for _ in range(_CUT_ROUNDS):
            scale = self._scale()
            restriction = self.program.restrict(self._with_incumbent(self._promising()), self.costs * scale)
            outcome = self.solver.solve(restriction.model)
            if outcome["duals"] is not None:
                duals = np.zeros(len(restriction.rows))
                duals[restriction.rows] = outcome["duals"] / scale
                bound, reduced = self.program.lagrangian(self.costs, duals, restriction.columns)
                self.incumbent.raise_bound(min(bound, self.incumbent.cost))
                self.floors = np.maximum(self.floors, bound + np.maximum(reduced, 0))
            if outcome["status"] != "optimal":
                return False
            values = self._values(restriction, outcome)
            if not self.program.forbid(violated_cycles(self.core, values)) or self.incumbent.proved:
                break
        self._round(values)
        return True

    def _close_gap(self) -> None:
        count = _FIRST_CHOICES + 2 * len(self.chosen)
        while not self.incumbent.proved:
            choices = self._promising()
            if choices.sum() > 2 * count:
                choices[np.argsort(self.floors, kind="stable")[count:]] = False
            choices = self._with_incumbent(choices)
            scale = self._scale()
            restriction = self.program.restrict(choices, self.costs * scale)
            model = restriction.model
            model["integral"] = True
            model["start"] = self.program.point(self.chosen)[restriction.columns]
            model["options"] = {"mip_rel_gap": TOLERANCE / 4, "mip_abs_gap": 0.9 * self.incumbent.unit * scale}
            outcome = self.solver.solve(model)
            values = self._values(restriction, outcome)
            cyclic = self.program.forbid(violated_cycles(self.core, values))
            if values:
                self._round(values)
            outside = float(self.floors[~choices].min(initial=self.incumbent.cost))
            self.incumbent.raise_bound(min(outside, outcome["bound"] / scale))
            if outcome["status"] != "optimal":
                return
            if not cyclic:
                if not (self._promising() & ~choices).any():
                    return
                count *= 4

    def _scale(self) -> float:
        return 2.0 ** math.ceil(math.log2(_SCALED_COST / self.incumbent.cost))

    def _promising(self) -> Mask:
        return self.floors < self.incumbent.cost - self.incumbent.margin

    def _with_incumbent(self, choices: Mask) -> Mask:
        choices[self.chosen] = True
        return choices

    def _values(self, restriction: Restriction, outcome: Outcome) -> dict[int, float]:
        if outcome["values"] is None:
            return {}
        choices = np.flatnonzero(restriction.columns[: len(self.costs)])
        values = outcome["values"][: len(choices)]
        return dict(zip(choices[values > _ZERO].tolist(), values[values > _ZERO].tolist(), strict=True))

    def _round(self, values: dict[int, float]) -> None:
        core = self.core.keeping(support := sorted({*values, *self.chosen}))
        weights = [1 - min(values.get(choice, 0.0), 1.0) for choice in support]
        best, _ = derive(core, weights)
        chosen = construct(core, weights, best, 6, self.deadline)
        if chosen is not None:
            chosen = [support[choice] for choice in improve(core, chosen, weights, best, self.deadline)]
            if self.core.price(chosen) < self.core.price(self.chosen):
                self.chosen = chosen
                self.incumbent.offer(self.core.origins[choice] for choice in chosen)
