"""A plan as the JSON that the page's scripts draw. Kernels refer to tensors by number, since names can repeat."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

from onnx_ir import DataType

from eqfuse.backends.emit import Emitted
from eqfuse.egraph.kernels import Kernel, Step
from eqfuse.egraph.operators import Kind
from eqfuse.egraph.terms import Node, Value
from eqfuse.pages.roofline import operations
from eqfuse.reporting.report import launches, value_name
from eqfuse.search import Outcome

NO_LAUNCH = "no launch"
_HEAVIEST_FIRST = (Kind.CUBE, Kind.REDUCTION, Kind.OPAQUE, Kind.ELEMENTWISE, Kind.MOVEMENT, *Kind)


def graph_data(outcome: Outcome, emitted: Emitted) -> dict[str, Any]:
    steps, results = outcome.plan.steps, outcome.program.outputs
    values = [value for step in steps for value in (*step.kernel.inputs, *step.kernel.stores)]
    numbers = {value: number for number, value in enumerate(dict.fromkeys([*values, *results]))}
    by_pipe = any(_bound(step) for step in steps)
    return {
        "name": outcome.program.source.name or "",
        "cost": outcome.plan.cost,
        "colouredBy": "bound" if by_pipe else "kind",
        "tensors": [
            {"name": value_name(value, emitted), "type": _type(value), "constant": value.const is not None}
            for value in numbers
        ],
        "outputs": [numbers[value] for value in dict.fromkeys(results)],
        "kernels": [_kernel(step, emitted, numbers, by_pipe) for step in steps],
    }


def _kernel(step: Step, emitted: Emitted, numbers: Mapping[Value, int], by_pipe: bool) -> dict[str, Any]:
    kernel, price = step.kernel, step.price
    return {
        "name": emitted.kernel_names[kernel],
        "cost": price.cost,
        "traffic": _finite(price.traffic),
        "operations": operations(kernel),
        "launches": launches(step),
        "onHost": all(node.kind is Kind.HOST for node in kernel.nodes),
        "group": _group(step, by_pipe),
        "pipes": list(_pipes(step).items()),
        "details": [(str(key), _text(value)) for key, value in price.details.items() if key != "bound"],
        "rules": step.rules,
        "inputs": [numbers[value] for value in kernel.inputs],
        "outputs": [numbers[value] for value in kernel.stores],
        "leader": kernel.nodes.index(_leader(kernel)),
        "operators": _operators(kernel, emitted),
    }


def _operators(kernel: Kernel, emitted: Emitted) -> list[dict[str, Any]]:
    writers = {value: row for row, node in enumerate(kernel.nodes) for value in node.outputs}
    return [
        {
            "op": node.name,
            "sources": node.sources,
            "rule": node.derivation.rule if node.source is None and node.derivation else None,
            "reads": sorted({writers[value] for value in node.inputs if value in writers}),
            "writes": [value_name(value, emitted) for value in node.outputs],
            "sizes": node.output.sizes,
        }
        for node in kernel.nodes
    ]


def _group(step: Step, by_pipe: bool) -> str:
    """What colours a kernel: its busiest pipe or, on a target without pipes, the kind of its heaviest operator."""
    if not launches(step):
        return NO_LAUNCH
    return (_bound(step) or "unknown") if by_pipe else _leader(step.kernel).kind.value


def _bound(step: Step) -> str:
    pipes = _pipes(step)
    return str(step.price.details.get("bound") or max(pipes, key=pipes.__getitem__, default=""))


def _leader(kernel: Kernel) -> Node:
    return min(kernel.nodes, key=lambda node: _HEAVIEST_FIRST.index(node.kind))


def _pipes(step: Step) -> dict[str, float]:
    return {str(name): _finite(cost) for name, cost in step.price.pipes.items() if _finite(cost) > 0}


def _finite(number: object) -> float:
    """Of a user's price only the cost is checked, and JSON has no NaN."""
    return float(number) if isinstance(number, Real) and math.isfinite(number) else 0.0


def _text(detail: object) -> str:
    if isinstance(detail, bool):
        return "yes" if detail else "no"
    if isinstance(detail, list | tuple):
        return ", ".join(map(str, detail))
    return f"{detail:,}" if isinstance(detail, int) else str(detail)


def _type(value: Value) -> str:
    """At the sizes that were priced."""
    dtype = "unknown" if value.dtype is DataType.UNDEFINED else value.dtype.name.lower()
    return f"{dtype}{'[...]' if value.type.shape is None else list(value.sizes)}"
