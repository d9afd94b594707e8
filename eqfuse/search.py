"""From a lifted program to its cheapest plan: rewrite, fuse, price, extract."""

import logging
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from eqfuse.egraph.ancestry import Ancestry
from eqfuse.egraph.errors import InputError
from eqfuse.egraph.kernels import Kernel, Plan, Step, Target
from eqfuse.egraph.lifting import Program, bodies_of
from eqfuse.egraph.rules import Rule
from eqfuse.egraph.saturation import Budget, Saturation, derivations_behind, saturate
from eqfuse.egraph.terms import Node, Refusal
from eqfuse.extract.covering import covering_problem
from eqfuse.extract.exact import exact
from eqfuse.extract.greedy import greedy
from eqfuse.extract.merging import OperatorGraph, merge_greedily
from eqfuse.extract.problem import Problem
from eqfuse.rewrites import fusion
from eqfuse.settings import Settings


@dataclass
class Clock:
    """The time that each phase took, and the time that the search has left."""

    seconds: dict[str, float] = field(default_factory=dict)
    deadline: float | None = None

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        logging.getLogger("eqfuse.progress").info(name)
        start = time.monotonic()
        yield
        self.seconds[name] = self.seconds.get(name, 0) + time.monotonic() - start

    def share(self, fraction: float) -> float | None:
        """A deadline that leaves the rest of the remaining time to later phases."""
        now = time.monotonic()
        return None if self.deadline is None else now + fraction * (self.deadline - now)


@dataclass(frozen=True)
class Outcome:
    program: Program
    plan: Plan
    unfused: Plan  # the program as written, one operator a kernel
    lower_bound: float
    proven: bool
    limits_hit: list[str]
    saturation: Saturation
    candidates: fusion.Candidates
    problem: Problem  # choice `i` is `candidates.steps[i]`

    def rules_matched(self) -> Counter[str]:
        return self.program.graph.folded + self.saturation.matched + self.candidates.matched

    def rules_used(self) -> Counter[str]:
        program = self.program
        derivations = derivations_behind(program.graph, self.saturation, self.plan.nodes, program.outputs)
        used = Counter(derivation.rule for derivation in derivations)
        used.update(rule for step in self.plan.steps for rule in step.rules)
        used[fusion.RECOMPUTE.name] = len(fusion.recomputed(self.plan.kernels))
        return program.graph.folded + used


def search_all(main: Program, settings: Settings, clock: Clock) -> list[Outcome]:
    """The outcomes of a program and then of every body that its plan runs."""
    outcomes, pending = [], [main]
    while pending:
        outcomes.append(search(pending.pop(0), settings, clock))
        pending += [body for node in outcomes[-1].plan.nodes for body in bodies_of(node.op.attrs)]
    return outcomes


def search(program: Program, settings: Settings, clock: Clock) -> Outcome:
    graph, target, rules = program.graph, settings.target, settings.rules
    with clock.phase("rewrite"):
        saturation = saturate(graph, rules.on(Rule), Budget.for_graph(graph, clock.share(0.3)))
        program.settle_outputs()
    with clock.phase("fuse"):
        unfused = Plan(tuple(_alone(node, target) for node in program.operators))
        candidates = fusion.Candidates(Ancestry(graph, program.outputs), target, rules)
        seeds = [
            merge_greedily(operators, target, candidates.legal, clock.share(0.3))
            for operators in _operator_graphs(candidates, clock)
        ]
        for step in (step for seed in seeds for step in seed if step.rules):
            candidates.add(step)
        candidates.grow(clock.share(0.5))
    with clock.phase("extract"):
        steps = candidates.steps
        problem = covering_problem(candidates.ancestry, steps, recompute=candidates.recompute)
        index = {candidates.key(step.kernel): i for i, step in enumerate(steps)}
        starts = [[index[candidates.key(step.kernel)] for step in seed] for seed in seeds]
        solution = (greedy if settings.strategy == "greedy" else exact)(problem, starts, clock.deadline)
    plan = Plan(tuple(steps[i] for i in solution.chosen))
    limits = list(dict.fromkeys([*saturation.limits_hit, *candidates.limits_hit, *solution.limits_hit]))
    proven = solution.optimal and not limits
    bound = plan.cost if solution.optimal else min(solution.lower_bound, plan.cost)
    return Outcome(program, plan, unfused, bound, proven, limits, saturation, candidates, problem)


def _alone(node: Node, target: Target) -> Step:
    kernel = Kernel.of([node], dict.fromkeys(node.outputs))
    price = target.price(kernel)
    if isinstance(price, Refusal):
        raise InputError(f"The target {target.name} cannot run {node.name} ({price.reason}); choose another target.")
    return Step(kernel, price)


def _operator_graphs(candidates: fusion.Candidates, clock: Clock) -> list[OperatorGraph]:
    """The graphs to merge greedily: the cheapest unfused program after rewriting, and the model's own."""
    ancestry, everything = candidates.ancestry, candidates.singles
    programs: list[Sequence[Step]] = []
    for singles in (everything, [step for step in everything if _is_written(step.kernel.nodes[0])]):
        problem = covering_problem(ancestry, singles)
        chosen = [singles[i] for i in greedy(problem, (), clock.share(0.2)).chosen]
        if chosen not in programs:
            programs.append(chosen)
    return [OperatorGraph(program, ancestry.outputs) for program in programs]


def _is_written(node: Node) -> bool:
    return node.derivation is None
