"""`--strategy atc`: our emulation of what ATC makes of a model. It has not been checked against a real ATC."""

from collections.abc import Collection, Iterable, Sequence
from typing import Protocol

from eqfuse.egraph.binding import matches_at
from eqfuse.egraph.kernels import Kernel, Target
from eqfuse.egraph.rules import RuleSet
from eqfuse.egraph.terms import Node, Refusal, Value
from eqfuse.rewrites.atc.emulation import Emulation
from eqfuse.rewrites.atc.flow import Flow
from eqfuse.rewrites.atc.passes import Pass, in_order

# ATC folds constants and shapes and drops no-ops before any named pass. Its layer norm has a scale and a bias.
_BEFORE = ("folding", "noops", "shapes", "views")
_AFTER = ("scale_into_norm", "bias_into_norm")


class _Graph(Protocol):
    """What is used of `extract`'s operator graph, which this folder may not import."""

    @property
    def steps(self) -> Iterable[Node]: ...

    @property
    def outputs(self) -> Collection[Value]: ...

    @property
    def may_recompute(self) -> bool: ...


class Atc:
    name = "atc"

    def __init__(self, rules: RuleSet) -> None:
        self._passes = in_order(rules.on(Pass))
        self._named = {rule: atc_pass for atc_pass in self._passes for rule in atc_pass.rules}
        self.rewrites = (*_BEFORE, *self._named, *_AFTER)

    def admits(self, rule: str, matched: Sequence[Node]) -> bool:
        """Our rules reach further than the passes that name them."""
        return rule not in self._named or lies_among(self._named[rule], matched)

    def groups(self, graph: _Graph, target: Target) -> list[list[Node]]:
        flow = Flow(graph.steps, graph.outputs)

        def accept(kernel: Kernel) -> bool:
            shares_loads = any(flow.escapes(load.output, kernel.nodes) for load in flow.loads(kernel.nodes))
            return (graph.may_recompute or not shares_loads) and not isinstance(target.price(kernel), Refusal)

        groups = Emulation(flow, accept).run(self._passes).groups
        fused = {node for group in groups for node in group.nodes}
        # A load that is read elsewhere too has to run on its own as well.
        lone = [load for group in groups for load in group.loads if flow.uses(load.output) and load not in fused]
        return [*([*group.loads, *group.nodes] for group in groups), *([load] for load in lone)]


def lies_among(atc_pass: Pass, nodes: Sequence[Node]) -> bool:
    """Whether these nodes hold the pass's pattern."""
    if not atc_pass.takes_shapes_of(nodes):
        return False
    makers = {value: [node] for node in nodes for value in node.outputs}
    return any(any(matches_at(atc_pass.pattern, node, lambda value: makers.get(value, ()))) for node in nodes)
