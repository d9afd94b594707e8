"""Partitioning: each match of a user's pattern in the input graph becomes a call of a named function."""

from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from eqfuse.backends.naming import Names
from eqfuse.egraph import foreign
from eqfuse.egraph.binding import matches_as_written
from eqfuse.egraph.errors import InputError
from eqfuse.egraph.input_graph import InputGraph
from eqfuse.egraph.kernels import Kernel
from eqfuse.egraph.lifting import Program, bodies_of, lift
from eqfuse.egraph.rules import Gate, Match, Partition, Refused
from eqfuse.egraph.saturation import declined
from eqfuse.egraph.terms import Node, Value


@dataclass
class Partitioned:
    """What the partitioning rules did."""

    graphs: list[InputGraph] = field(default_factory=list)  # as they were before
    taken: list[tuple[str, Match]] = field(default_factory=list)
    refused: list[Refused] = field(default_factory=list)

    @property
    def counts(self) -> Counter[str]:
        return Counter(name for name, _ in self.taken)


def apply_partitions(model: ir.Model, rules: Sequence[Partition], sizes: Mapping[str, int]) -> Partitioned:
    """Change `model`, whose nodes have names. Where matches overlap, the earlier rule wins, and then the later end."""
    done = Partitioned()
    if not rules:
        return done
    outliner = _Outliner(model)
    for program in list(_programs(lift(model, sizes))):
        written = program.graph.written
        done.graphs.append(written)
        position = {node: i for i, node in enumerate(written.nodes)}
        owners: dict[Node, frozenset[Node]] = {}
        for rule in rules:
            matches = matches_as_written(rule.pattern, written)
            for match in sorted(matches, key=lambda match: (-position[match.nodes[0]], -len(set(match.nodes)))):
                nodes = frozenset(match.nodes)
                if not (answer := rule.call(match.scope(program.graph))) and not isinstance(answer, Mapping):
                    done.refused.append(Refused(rule.name, match.nodes, Gate.CHECK, declined(answer)))
                elif (obstacle := _obstacle(nodes, owners, written)) is not None:
                    if not any(name == rule.name and nodes <= set(other.nodes) for name, other in done.taken):
                        done.refused.append(Refused(rule.name, match.nodes, Gate.BOUNDARY, obstacle))
                else:
                    owners.update(dict.fromkeys(nodes, nodes))
                    body = _body(sorted(nodes, key=position.__getitem__), match.roots, written)
                    outliner.outline(body, rule, {**rule.attributes, **(answer if isinstance(answer, Mapping) else {})})
                    done.taken.append((rule.name, match))
    model.graph.sort()
    return done


def _programs(program: Program) -> Iterator[Program]:
    yield program
    for node in program.operators:
        for body in bodies_of(node.op.attrs):
            yield from _programs(body)


def _obstacle(nodes: Collection[Node], owners: Mapping[Node, Collection[Node]], written: InputGraph) -> str | None:
    """Why these nodes cannot become one, beside those that already have."""
    for node in sorted(nodes, key=lambda node: node.sources):
        if node in owners:
            return f"{node.sources[0]} already belongs to another composite"
        if bodies_of(node.op.attrs):
            return f"{node.sources[0]} has a subgraph"
    if len({node.source and node.source.graph for node in nodes}) > 1:
        return "its nodes lie in different graphs"
    pending = [reader for node in nodes for reader in written.readers(node.outputs) if reader not in nodes]
    seen = set(pending)
    while pending:
        outside = pending.pop()
        for reader in (*written.readers(outside.outputs), *owners.get(outside, ())):
            if reader in nodes:
                return f"{outside.sources[0]} lies on a path that leaves the match and comes back"
            if reader not in seen:
                seen.add(reader)
                pending.append(reader)
    return None


def _body(nodes: Sequence[Node], roots: Sequence[Value], written: InputGraph) -> Kernel:
    """The match's own outputs come first, and then each inner value that is read outside."""
    inner = (value for node in nodes for value in node.outputs)
    escaping = (v for v in inner if written.is_output(v) or not set(written.readers([v])) <= set(nodes))
    return Kernel.of(nodes, dict.fromkeys([*roots, *escaping]))


class _Outliner:
    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._node_names = Names(node.name for node in model.graph.all_nodes())
        self._function_names = Names()
        for function in model.functions.values():
            self._function_names.reserve(function.name)
        self._functions: dict[Hashable, ir.Function] = {}

    def outline(self, body: Kernel, rule: Partition, attributes: Mapping[str, Any]) -> None:
        sources = [node.source for node in body.nodes if node.source is not None]
        made = {value.name: value for source in sources for value in source.outputs}
        results = [made[value.names[0]] for value in body.stores]
        read = (value for source in sources for value in source.inputs if value is not None)
        arguments = list(dict.fromkeys(value for value in read if value.producer() not in sources))
        try:
            attrs = ir.convenience.convert_attributes(attributes)
        except (TypeError, ValueError) as error:
            where = f"An attribute of the rule {rule.name} at {rule.origin}"
            raise InputError(f"{where} cannot be stored; use numbers, strings or lists of one of them.") from error
        function = self._function(rule, sources, arguments, results, attrs)
        call = ir.Node(function.domain, function.name, arguments, attrs, num_outputs=len(results))
        call.name = self._node_names.claim([], rule.composite)
        foreign.attach_body(call, body)
        graph = sources[0].graph
        assert graph is not None
        ir.convenience.replace_nodes_and_values(graph, sources[-1], sources, [call], results, call.outputs)

    def _function(
        self,
        rule: Partition,
        sources: Sequence[ir.Node],
        arguments: Sequence[ir.Value],
        results: Sequence[ir.Value],
        attrs: Sequence[ir.Attr],
    ) -> ir.Function:
        """Matches with the same body share a function. Another body takes the name with a number."""
        local = {value: ir.Value(name=f"in{i}") for i, value in enumerate(arguments)}
        nodes = []
        for source in sources:
            for value in source.outputs:
                local[value] = ir.Value(name=value.name and f"t{len(local) - len(arguments)}")
            inputs, outputs = [value and local[value] for value in source.inputs], [local[v] for v in source.outputs]
            own = list(source.attributes.values())
            nodes.append(ir.Node(source.domain, source.op_type, inputs, own, outputs=outputs, overload=source.overload))
        key = (
            rule.domain,
            rule.composite,
            *(ir.serde.serialize_node(node).SerializeToString() for node in nodes),
            *(local[value].name for value in results),
            *(attr.name for attr in attrs),
        )
        if key not in self._functions:
            imports = {d: v for d, v in self._model.opset_imports.items() if any(node.domain == d for node in nodes)}
            parameters, returned = [local[value] for value in arguments], [local[value] for value in results]
            function = self._functions[key] = ir.Function(
                rule.domain,
                self._function_names.claim([rule.composite], rule.composite),
                graph=ir.Graph(parameters, returned, nodes=nodes, opset_imports=imports),
                attributes=[ir.Attr(attr.name, attr.type, None) for attr in attrs],
            )
            self._model.functions[function.identifier()] = function
            self._model.opset_imports.setdefault(rule.domain, 1)
        return self._functions[key]
