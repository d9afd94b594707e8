"""Applying rules until nothing changes or a budget runs out."""

import time
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum

from eqfuse.egraph.graph import EGraph
from eqfuse.egraph.matching import Matcher
from eqfuse.egraph.rules import Match, Outcome, Rule
from eqfuse.egraph.terms import Derivation, Node, Refusal, Value


class Stop(Enum):
    SATURATED = "saturated"
    NODES = "e-nodes"
    ROUNDS = "rounds"
    TIME = "time"


@dataclass(frozen=True)
class Budget:
    nodes: int  # e-nodes in all
    rounds: int = 200
    matches: int = 500_000  # of one pattern in one round
    deadline: float | None = None  # on `time.monotonic`

    @staticmethod
    def for_graph(graph: EGraph, deadline: float | None = None) -> "Budget":
        size = len(graph.nodes)
        return Budget(nodes=size + min(10_000 + 10 * size, 100_000), deadline=deadline)


@dataclass(frozen=True, slots=True)
class Application:
    """A rule has shown that the nodes `built` compute `roots`, as the nodes `matched` do."""

    rule: str
    matched: tuple[Node, ...]
    built: tuple[Node, ...]  # each after those that it reads
    roots: tuple[Value, ...]

    def settled(self, graph: EGraph) -> "Application":
        """The same, in the nodes and classes that later unions have left."""
        matched, built = (tuple(map(graph.survivor, nodes)) for nodes in (self.matched, self.built))
        return Application(self.rule, matched, built, tuple(map(graph.find, self.roots)))


@dataclass
class Saturation:
    """What a run did, and why it stopped."""

    stop: Stop = Stop.SATURATED
    rounds: int = 0
    banned: Collection[str] = ()
    matched: Counter[str] = field(default_factory=Counter)  # how often each rule gave an equal value
    applied: list[tuple[Derivation, Value]] = field(default_factory=list)  # each one that taught something
    log: list[Application] = field(default_factory=list)  # each one that built nodes, new or not

    @property
    def limits_hit(self) -> list[str]:
        stop = [] if self.stop is Stop.SATURATED else [self.stop.value]
        return [*stop, *(f"matches of {name}" for name in sorted(self.banned))]


def saturate(graph: EGraph, rules: Sequence[Rule], budget: Budget | None = None) -> Saturation:
    """Add to `graph` all that `rules` derive. Budgets are checked at each match, as one round can grow it 30-fold."""
    budget = budget or Budget.for_graph(graph)
    matcher = Matcher(graph, rules, budget.matches)
    run = Saturation(banned=matcher.banned)
    waiting: list[tuple[Rule, Match]] | None = []  # matches of rules about siblings, until those have run
    matcher.close()
    while run.stop is Stop.SATURATED:
        if run.rounds == budget.rounds:
            run.stop = Stop.ROUNDS
            break
        run.rounds += 1
        for rule, match in matcher.new_matches():
            if (stop := _exhausted(graph, budget)) is not None:
                run.stop = stop
                break
            if rule.group_by is None:
                _apply(graph, rule, match, run)
            elif waiting is not None:
                waiting.append((rule, match))
        if not (graph.fresh or graph.unions):
            if not waiting or run.stop is not Stop.SATURATED:
                break
            _apply_to_siblings(graph, waiting, run)
            waiting = None
        matcher.close()
    return run


def _exhausted(graph: EGraph, budget: Budget) -> Stop | None:
    if len(graph.nodes) >= budget.nodes:
        return Stop.NODES
    return Stop.TIME if budget.deadline is not None and time.monotonic() > budget.deadline else None


def _apply(graph: EGraph, rule: Rule, match: Match, run: Saturation) -> None:
    trail: list[Node] = []
    outcome: Outcome = rule.call({"trail": trail, **match.scope(graph)})
    if isinstance(outcome, Value):
        outcome = {match.root: outcome}
    elif isinstance(outcome, Sequence):
        outcome = dict(zip(match.nodes[0].outputs, outcome, strict=True))
    if outcome and not isinstance(outcome, Refusal):
        _equate(graph, outcome, Derivation(rule.name, (*match.nodes, *trail)), run)


def _apply_to_siblings(graph: EGraph, matches: Iterable[tuple[Rule, Match]], run: Saturation) -> None:
    groups: dict[Hashable, tuple[Rule, list[Match]]] = {}
    for rule, match in matches:
        if rule.group_by is not None and all(node.id in graph.nodes for node in match.nodes):
            bindings = {name: graph.find(v) if isinstance(v, Value) else v for name, v in match.bindings.items()}
            _, group = groups.setdefault((rule.name, bindings[rule.group_by.name]), (rule, []))
            group.append(Match(graph.find(match.root), match.nodes, bindings))
    for rule, group in groups.values():
        outcome = rule.call({"matches": group, "graph": graph})
        if outcome and isinstance(outcome, Mapping):
            nodes = dict.fromkeys(node for match in group if match.root in outcome for node in match.nodes)
            _equate(graph, outcome, Derivation(rule.name, tuple(nodes)), run)


def _equate(graph: EGraph, equal: Mapping[Value, Value], derivation: Derivation, run: Saturation) -> None:
    if any(old.type != new.type for old, new in equal.items()):
        return
    size = len(graph.nodes)
    built: list[Node] = []
    classes = graph.add_terms(list(equal.values()), derivation, built)
    if classes is None:
        return
    if built:
        run.log.append(Application(derivation.rule, derivation.matched, tuple(built), tuple(equal)))
    run.matched[derivation.rule] += 1
    merged = [graph.union(old, new) for old, new in zip(equal, classes, strict=True)]
    if any(merged) or len(graph.nodes) > size:
        run.applied.append((derivation, classes[0]))


def derivations_behind(
    graph: EGraph, run: Saturation, nodes: Collection[Node], outputs: Iterable[Value]
) -> set[Derivation]:
    """The applications that a program made of `nodes` rests on.

    They are those that made its nodes, those that made what these matched, and those that let it do without a node
    by showing its value to be one that the program has anyway.
    """
    chosen = set(nodes)
    live = {value for node in nodes for value in (*node.inputs, *node.outputs)}.union(map(graph.find, outputs))
    makers = {node.derivation for node in graph.nodes.values()}
    pending = [node.derivation for node in nodes]
    for derivation, value in run.applied:
        root, value = derivation.matched[0], graph.find(value)
        if derivation not in makers and value in live and root.derivation is None and root not in chosen:
            pending.append(derivation)
    used: set[Derivation] = set()
    while pending:
        if (step := pending.pop()) is not None and step not in used:
            used.add(step)
            pending += [node.derivation for node in step.matched]
    return used
