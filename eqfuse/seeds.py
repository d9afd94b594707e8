"""Plans for fixed programs of an e-graph: a baseline's result, and what the exact search starts from."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import TypeAlias

from eqfuse.baselines import rewrite_order
from eqfuse.egraph import destructive
from eqfuse.egraph.errors import InputError
from eqfuse.egraph.kernels import Kernel, Plan, Step
from eqfuse.egraph.rules import RuleSet
from eqfuse.egraph.saturation import Saturation
from eqfuse.egraph.terms import Node, Refusal, Value
from eqfuse.extract.covering import covering_problem
from eqfuse.extract.greedy import greedy
from eqfuse.extract.merging import merge_greedily
from eqfuse.extract.operator_graph import OperatorGraph
from eqfuse.extract.strategies.protocol import Gate, Strategy, plan_of, rewrites_of
from eqfuse.rewrites.fusion import Candidates

Admits: TypeAlias = Callable[[str, Sequence[Node]], bool]
"""Whether a strategy applies the rule of this name where it matched these nodes."""


class Planner:
    def __init__(self, candidates: Candidates, saturation: Saturation, rules: RuleSet) -> None:
        self.gate = Gate(candidates.target, candidates.legal)
        self._candidates, self._saturation, self._rules = candidates, saturation, rules
        self._costs = {step.kernel.nodes[0]: step.price.cost for step in reversed(candidates.singles)}
        self._rewritten: dict[tuple[tuple[str, ...] | None, Admits | None], OperatorGraph] = {}

    def follow(self, strategy: Strategy) -> Plan:
        """A strategy's own plan."""
        graph = self.rewritten(rewrites_of(strategy), getattr(strategy, "admits", None))
        return plan_of(graph, strategy.groups(graph, self.gate), self.gate, strategy.name)

    def rewritten(self, names: tuple[str, ...] | None, admits: Admits | None = None) -> OperatorGraph:
        """The model after these rewrites, applied destructively; for None, after the whole library."""
        if (names, admits) not in self._rewritten:
            nodes = destructive.rewrite(
                self._candidates.ancestry,
                (a for a in self._saturation.log if admits is None or admits(a.rule, a.matched)),
                rewrite_order(names, self._rules),
                lambda node: self._costs.get(node, math.inf),
                only_if_cheaper=names is None,
                deadline=self.gate.deadline,
            )
            self._rewritten[names, admits] = self._graph(self._alone(node, stores) for node, stores in nodes.items())
        return self._rewritten[names, admits]

    def seeds(self, baselines: Sequence[Strategy], deadline: float | None) -> Iterator[Plan]:
        """The baselines' plans, and greedy merging's of the cheapest unfused program and of the model's own."""
        yield from map(self.follow, baselines)
        ancestry, singles = self._candidates.ancestry, self._candidates.singles
        cheapest = self._graph(singles[i] for i in greedy(covering_problem(ancestry, singles), (), deadline).chosen)
        for graph in {frozenset(graph.steps): graph for graph in (cheapest, self.rewritten(()))}.values():
            yield self._merged(graph)

    def _merged(self, graph: OperatorGraph, start: Iterable[Collection[Node]] = ()) -> Plan:
        return plan_of(graph, merge_greedily(graph, self.gate, start), self.gate, "greedy")

    def _graph(self, singles: Iterable[Step]) -> OperatorGraph:
        candidates = self._candidates
        return OperatorGraph(list(singles), candidates.ancestry.outputs, may_recompute=candidates.recompute)

    def _alone(self, node: Node, stores: Sequence[Value]) -> Step:
        step = self.gate.step(Kernel.of([node], stores))
        if isinstance(step, Refusal):
            raise cannot_run(self.gate.name, node, step)
        return step


def cannot_run(target: str, node: Node, refusal: Refusal) -> InputError:
    return InputError(f"The target {target} cannot run {node.name} ({refusal.reason}); choose another target.")
