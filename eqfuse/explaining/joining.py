"""The cheapest plan in which some operators share a kernel, or why there is none."""

from collections.abc import Callable, Collection, Iterable, Sequence

from eqfuse.constraints import judge, known_steps, solve_among, steps_apart
from eqfuse.egraph.kernels import Kernel, Step
from eqfuse.egraph.terms import Node, Refusal
from eqfuse.explaining.answers import Inquiry, shortened
from eqfuse.extract.operator_graph import OperatorGraph
from eqfuse.search import Outcome
from eqfuse.seeds import Planner

Group = tuple[OperatorGraph, Collection[Node]]


def planner_of(inquiry: Inquiry, outcome: Outcome) -> Planner:
    return Planner(outcome.candidates, outcome.saturation, inquiry.run.settings.rules)


def joined(
    inquiry: Inquiry, outcome: Outcome, names: frozenset[str], groups: Sequence[Group], shares: Callable[[Kernel], bool]
) -> Outcome | Refusal:
    """The best plan that does the work of the model's nodes `names` only in kernels that pass `shares`.

    `groups` are the operators that do it, in one program or several.
    A shared kernel is a candidate of the search, a group with all that lies between its members, or the same with
    the whole kernels that they are in now.
    """
    members = {node for _, nodes in groups for node in nodes}
    touched = {node for kernel in outcome.plan.kernels if not members.isdisjoint(kernel.nodes) for node in kernel.nodes}
    tried = [
        _kernel_of(graph, group, outcome)
        for graph, nodes in groups
        for group in (nodes, {*nodes, *touched.intersection(graph.operators)})
    ]
    known = known_steps(outcome)
    shared = [*(s for s in tried if isinstance(s, Step)), *(s for s in known if shares(s.kernel))]
    if not shared:
        return next(refusal for refusal in tried if isinstance(refusal, Refusal))
    apart = steps_apart(
        outcome, lambda k: not names.isdisjoint(inquiry.work.of_kernel(k)), set(outcome.plan.nodes) - members
    )
    solved = solve_among(outcome, [*shared, *apart], inquiry.run.settings.strategy, inquiry.deadline())
    if solved is not None and any(map(shares, solved.plan.kernels)):
        return solved
    first = tried[0]
    return first if isinstance(first, Refusal) else Refusal("no plan was found that has such a kernel")


def _kernel_of(graph: OperatorGraph, nodes: Collection[Node], outcome: Outcome) -> Step | Refusal:
    between = _between(graph, nodes)
    step = judge(graph.kernel({*nodes, *between}), outcome.candidates)
    if isinstance(step, Refusal) and between:
        others = shortened(dict.fromkeys(name for node in between for name in node.sources or [node.name]), 2)
        return Refusal(f"{step.reason} (the kernel would also hold {others}, on a path between them)")
    return step


def _between(graph: OperatorGraph, nodes: Collection[Node]) -> list[Node]:
    """The other operators on paths from one of `nodes` to another."""

    def reach(order: Iterable[Node], *, forward: bool) -> set[Node]:
        found = set(nodes)
        for node in order:
            if forward and not found.isdisjoint(graph.waits_for(node)):
                found.add(node)
            elif not forward and node in found:
                found |= graph.waits_for(node)
        return found

    inside = reach(graph.operators, forward=True) & reach(reversed(graph.operators), forward=False)
    return [node for node in graph.operators if node in inside and node not in nodes]
