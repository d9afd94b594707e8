"""Which nodes of one ONNX graph depend on which. A node also reads whatever its subgraphs capture."""

from collections.abc import Collection, Iterable, Iterator

import onnx_ir as ir

from eqfuse.egraph.errors import InputError, unknown_name


def subgraphs_of(node: ir.Node) -> Iterator[ir.Graph]:
    """The graphs in a node's attributes, at any depth."""
    for attr in node.attributes.values():
        if attr.type in (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS):
            for graph in [attr.value] if attr.type == ir.AttributeType.GRAPH else attr.value:
                yield graph
                for inner in graph:
                    yield from subgraphs_of(inner)


def values_of(graph: ir.Graph) -> list[ir.Value]:
    """The values that a graph itself defines."""
    return [*graph.inputs, *graph.initializers.values(), *(value for node in graph for value in node.outputs)]


def reads(node: ir.Node) -> list[ir.Value]:
    """A node's inputs and then its captures, each once."""
    found, own = list(node.inputs), set()
    for graph in subgraphs_of(node):
        found += [*(value for inner in graph for value in inner.inputs), *graph.outputs]
        own.update(values_of(graph))
    return [value for value in dict.fromkeys(found) if value is not None and value not in own]


def made_by(nodes: Iterable[ir.Node]) -> list[ir.Value]:
    return [value for node in nodes for value in node.outputs if value.name]


def read_by(nodes: Iterable[ir.Node]) -> list[ir.Value]:
    return list(dict.fromkeys(value for node in nodes for value in reads(node)))


def ancestors(values: Iterable[ir.Value], given: Collection[ir.Value] = ()) -> set[ir.Node]:
    """The nodes that compute `values` when the `given` ones are at hand."""
    found: set[ir.Node] = set()
    pending = list(values)
    while pending:
        value = pending.pop()
        if value not in given and (node := value.producer()) is not None and node not in found:
            found.add(node)
            pending += reads(node)
    return found


def descendants(graph: ir.Graph, values: Iterable[ir.Value]) -> set[ir.Node]:
    """The nodes of a sorted graph that depend on `values`."""
    reached, found = set(values), set()
    for node in graph:
        if not reached.isdisjoint(reads(node)):
            found.add(node)
            reached.update(node.outputs)
    return found


def detour(graph: ir.Graph, nodes: Collection[ir.Node]) -> ir.Node | None:
    """The first other node on a path that leaves `nodes` and comes back, so that they cannot run as one."""
    around = (descendants(graph, made_by(nodes)) & ancestors(read_by(nodes))).difference(nodes)
    return next((node for node in graph if node in around), None)


def tensors_named(graph: ir.Graph, names: Collection[str], source: str) -> list[ir.Value]:
    known = {value.name: value for value in values_of(graph) if value.name}
    for name in names:
        if name not in known:
            raise unknown_name("tensor", name, known, f"name a node's input or output in the main graph of {source}")
    return [known[name] for name in dict.fromkeys(names)]


def nodes_named(graph: ir.Graph, names: Collection[str], source: str) -> list[ir.Node]:
    known = {node.name: node for node in graph if node.name}
    for name in names:
        if name not in known:
            raise unknown_name("node", name, known, f"name a node of the main graph of {source}")
    return [known[name] for name in dict.fromkeys(names)]


def between(graph: ir.Graph, starts: Collection[ir.Value], ends: Collection[ir.Value], source: str) -> list[ir.Node]:
    """The nodes on the paths from `starts` to `ends`, in order. Each of both must lie on such a path."""
    if not starts or not ends:
        raise InputError(f"A part of {source} needs tensors at both ends; name at least one for each.")
    inside = ancestors(ends, given=set(starts)) & descendants(graph, starts)
    read = set(read_by(inside))
    for end in ends:
        if end.producer() not in inside:
            raise InputError(
                f"In {source}, {end.name!r} is not computed from {_listing(starts)}; end at a tensor further on."
            )
    for start in starts:
        if start not in read:
            raise InputError(
                f"In {source}, {start.name!r} is not needed for {_listing(ends)}; leave it out, or end further on."
            )
    return [node for node in graph if node in inside]


def _listing(values: Iterable[ir.Value]) -> str:
    return " or ".join(repr(value.name) for value in values)
