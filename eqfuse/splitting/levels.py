"""Which nodes and tensors belong to each of the three models."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from eqfuse.egraph.errors import InputError
from eqfuse.egraph.operators import OPERATORS
from eqfuse.extensions.dataflow import ancestors, descendants, detour, made_by, read_by, reads, subgraphs_of


@dataclass(frozen=True)
class Level:
    nodes: list[ir.Node]
    inputs: list[ir.Value]  # the model's own, and outputs of earlier levels
    outputs: list[ir.Value]
    weights: list[ir.Value]


def levels_of(
    model: ir.Model, chosen: Collection[ir.Node], starts: Sequence[ir.Value], ends: Sequence[ir.Value], source: str
) -> tuple[Level, Level, Level]:
    """The inputs of level 1 begin with `starts` and its outputs with `ends`. Level 2 has the model's outputs."""
    graph = model.graph
    copied = _constant_nodes(model)
    if copied.issuperset(chosen):
        copied -= {*chosen, *descendants(graph, made_by(chosen))}
    inside = set(chosen) - copied
    if (outsider := detour(graph, inside)) is not None:
        raise InputError(
            f"Cannot split {source} there, because a path leaves the inside through the node {outsider.name!r} "
            "and comes back; include that node, or cut elsewhere."
        )
    live = ancestors([*graph.outputs, *read_by(inside)]) - inside - copied
    after = live & descendants(graph, made_by(inside))
    before = live - after

    def level(own: set[ir.Node], outputs: Sequence[ir.Value], first: Sequence[ir.Value] = ()) -> Level:
        needed = [*read_by(node for node in graph if node in own), *outputs]
        members = own | ancestors(value for value in needed if value.producer() in copied)
        nodes = [node for node in graph if node in members]
        given = [
            value for value in dict.fromkeys([*first, *read_by(nodes), *outputs]) if value.producer() not in members
        ]
        inputs = [value for value in given if value.is_graph_input() or not value.is_initializer()]
        return Level(nodes, inputs, list(outputs), [value for value in given if value.is_initializer()])

    last = level(after, list(graph.outputs))
    made = made_by(node for node in graph if node in inside)
    wanted, read = set(last.inputs), set(read_by(inside))
    results = list(dict.fromkeys([*ends, *(value for value in made if value in wanted)]))
    results = results or [value for value in made if value not in read]
    middle = level(inside, results, [value for value in starts if value.producer() not in copied])
    needed = dict.fromkeys([*middle.inputs, *last.inputs])
    # A model needs an output to run, so a level with nothing to compute hands on the model's inputs.
    handed = [value for value in needed if value.producer() in before]
    return level(before, handed or [value for value in graph.inputs if not value.is_initializer()]), middle, last


def _constant_nodes(model: ir.Model) -> set[ir.Node]:
    """The nodes that only prepare weights. Like a weight, they are copied to each level that needs them."""
    graph, found = model.graph, set()
    fixed = {value for value in graph.initializers.values() if model.ir_version < 4 or not value.is_graph_input()}
    for node in graph:
        if fixed.issuperset(reads(node)) and _is_deterministic(node):
            found.add(node)
            fixed.update(node.outputs)
    return found


def _is_deterministic(node: ir.Node) -> bool:
    operator = OPERATORS.get(node.op_type)
    random = node.op_type == "Dropout" or (operator is not None and operator.random)
    return not (node.domain or random or any(True for _ in subgraphs_of(node)))
