"""Where the unrestricted optimum gains on what ATC makes: the passes worth writing.

Each of ATC's kernels is charged to the optimum's kernels that do the work of its main node. What a kernel is charged,
less what it costs, is its saving. The savings of all kernels, some of them negative, add up to the gap.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from eqfuse.backends.emit import Emitted
from eqfuse.egraph.kernels import Plan, Step
from eqfuse.egraph.operators import Kind
from eqfuse.egraph.terms import Node
from eqfuse.run import Run

Origins: TypeAlias = Mapping[str, Sequence[str]]

_BY_WEIGHT = (Kind.CUBE, Kind.REDUCTION, Kind.OPAQUE, Kind.ELEMENTWISE, Kind.MOVEMENT)
_LEAST = 1e-4  # of the whole time: a smaller saving is not listed


def origins_of(run: Run, emitted: Emitted) -> Origins:
    """For each node of an emitted model, the names of the original nodes that it stands for."""
    by_tensor = {emitted.value_names.get(value): node.sources for node in run.main.plan.nodes for value in node.outputs}
    origins: dict[str, Sequence[str]] = {}
    for node in reversed(emitted.model.graph):
        # A part of an operator that was written out stands for whatever the part that reads it does.
        readers = (origins.get(reader.name or "") for reader in node.successors())
        found = (*(by_tensor.get(value.name) for value in node.outputs), *readers)
        origins[node.name or ""] = next(filter(None, found), ())
    return origins


def fusions_behind(deployed: Plan, optimum: Plan, origins: Origins) -> list[dict[str, Any]]:
    """The optimum's kernels that save time, grouped by their operators, the largest saving first."""
    holders: dict[str, list[tuple[Step, Node]]] = defaultdict(list)
    for step in optimum.steps:
        for node in step.kernel.nodes:
            for name in node.sources:
                holders[name].append((step, node))
    savings = {step.kernel: -step.price.cost for step in optimum.steps}
    for step in deployed.steps:
        heirs = _heirs(step, holders, origins)
        for heir in heirs:
            savings[heir.kernel] += step.price.cost / len(heirs)

    groups: dict[tuple[str, ...], list[Step]] = defaultdict(list)
    for step in optimum.steps:
        if abs(savings[step.kernel]) > 1e-9 * deployed.cost:
            groups[tuple(step.kernel.ops)].append(step)
    entries: list[dict[str, Any]] = [
        {
            "ops": list(ops),
            "count": len(steps),
            "saving": sum(savings[step.kernel] for step in steps),
            "sources": list(dict.fromkeys(name for node in steps[0].kernel.nodes for name in node.sources)),
        }
        for ops, steps in groups.items()
    ]
    worthwhile = (entry for entry in entries if entry["saving"] > _LEAST * deployed.cost)
    return sorted(worthwhile, key=lambda entry: -entry["saving"]) if optimum.cost < deployed.cost else []


def _heirs(step: Step, holders: Mapping[str, list[tuple[Step, Node]]], origins: Origins) -> list[Step]:
    """The kernels of the optimum that do the work of the main node of `step`."""
    for node in (node for kind in _BY_WEIGHT for node in reversed(step.kernel.nodes) if node.kind is kind):
        names = (name for source in node.sources for name in origins.get(source, [source]))
        found = [pair for name in names for pair in holders.get(name, ())]
        alike = [pair for pair in found if pair[1].name == node.name] or [p for p in found if p[1].kind is node.kind]
        if found:
            return list({heir.kernel: heir for heir, _ in alike or found}.values())
    return []
