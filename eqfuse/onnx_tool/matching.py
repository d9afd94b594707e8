"""Node descriptions as a pattern of our own language, and its matches."""

import itertools
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from eqfuse.egraph.binding import matches_as_written
from eqfuse.egraph.errors import InputError
from eqfuse.egraph.input_graph import InputGraph
from eqfuse.egraph.patterns import ANY, Either, Pattern, Var, call, optional, outputs, rest
from eqfuse.egraph.terms import ABSENT, UNKNOWN, Node, Op, Value
from eqfuse.extensions.dataflow import reads
from eqfuse.onnx_tool.descriptions import ANY_PORT, Link, Sketch


class Found(list[str]):
    """The names of a match. It remembers its nodes, because a fused node may take the name of one of them."""

    def __init__(self, nodes: Sequence[ir.Node]) -> None:
        super().__init__(node.name or "" for node in nodes)
        self.nodes = tuple(nodes)


def occurrences(
    sketch: Sketch, graph: ir.Graph, *, sole_readers: bool = False, shared: Mapping[tuple[str, int], str] | None = None
) -> list[Found]:
    """Every way to give each description a node of its own, in the graph's order.

    The input ports that have the same label in `shared` must read the same tensor.
    """
    translation = _Translation(sketch, graph, sole_readers, shared or {})
    producers = {link.producer for link in sketch.links}
    try:
        pattern = outputs(*(translation.node(name, 0) for name in sketch.nodes if name not in producers))
        matches = matches_as_written(pattern, _verbatim(graph))
    except RecursionError:
        raise InputError(f"A pattern of {len(sketch.nodes)} nodes is too deep to match; fuse it in parts.") from None
    position = {node: place for place, node in enumerate(graph)}
    found = {tuple(match[f"node {name}"].source for name in sketch.nodes) for match in matches}
    distinct = (nodes for nodes in found if len(set(nodes)) == len(nodes))
    return [Found(nodes) for nodes in sorted(distinct, key=lambda nodes: [position[node] for node in nodes])]


class _Translation:
    def __init__(self, sketch: Sketch, graph: ir.Graph, sole_readers: bool, shared: Mapping[tuple[str, int], str]):
        self._sketch, self._graph, self._sole_readers, self._shared = sketch, graph, sole_readers, shared
        self._spelt_out: set[str] = set()

    def node(self, name: str, output: int) -> Pattern:
        """A node with several readers is spelt out once, and elsewhere only named."""
        wanted, variable = self._sketch.nodes[name], Var(f"node {name}")
        placings = [[]] if name in self._spelt_out else self._operands(name)
        self._spelt_out.add(name)
        calls = [call(wanted.operators, [*operands, rest()], {}, loose=True).named(variable) for operands in placings]
        options = tuple(option if output == ANY_PORT else option.output(output) for option in calls)
        pattern = options[0] if len(options) == 1 else Either(options)

        def qualifies(value: Value) -> bool:
            return all(node.source and c.holds(node.source) for node in value.nodes for c in wanted.conditions)

        return pattern.where(qualifies) if wanted.conditions else pattern

    def _operands(self, name: str) -> list[list[Pattern]]:
        """The operands, for each way to place the links that may enter at any port."""
        operators = self._sketch.nodes[name].operators
        links = [link for link in self._sketch.links if link.reader == name]
        producers = [self._producer(link) for link in links]
        widest = max((len(n.inputs) for n in self._graph if not operators or n.op_type in operators), default=0)
        fixed = {port: Var(f"tensor {label}") for (reader, port), label in self._shared.items() if reader == name}
        placings = []
        for ports in itertools.product(*(range(widest) if link.input == ANY_PORT else [link.input] for link in links)):
            if len(set(ports)) == len(ports) and max(ports, default=-1) < widest:
                placed = {**fixed, **dict(zip(ports, producers, strict=True))}
                placings.append([placed.get(port, optional(ANY)) for port in range(max(placed, default=-1) + 1)])
        return placings

    def _producer(self, link: Link) -> Pattern:
        pattern = self.node(link.producer, link.output)
        return pattern.read_by(1) if self._sole_readers else pattern


def _verbatim(graph: ir.Graph) -> InputGraph:
    """The graph with every operator opaque. Lifting would drop Constant nodes, move operands and commute them."""

    def term(value: ir.Value | None) -> Value:
        if value is None:
            return ABSENT
        named = Value(UNKNOWN)
        named.names.append(value.name or "")
        return named

    drafts = []
    for node in graph:
        captures = [value for value in reads(node) if value not in node.inputs]
        op = Op(node.op_type, {}, len(node.outputs), domain=node.domain, opaque=True)
        draft = Node(op, tuple(map(term, [*node.inputs, *captures])), tuple(map(term, node.outputs)))
        draft.source, draft.sources = node, (node.name or "",)
        drafts.append(draft)
    return InputGraph([draft for draft in drafts if draft.outputs])
