"""Reading onnx-tool's node descriptions: operators, conditions on attributes, and links between ports."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx_ir as ir

from eqfuse.egraph.errors import InputError, unknown_name
from eqfuse.onnx_tool.node import attribute

Description: TypeAlias = Mapping[str, Any]

ANY_PORT = -1
_KEYS = ("name", "op", "attrs", "inport", "outport")
_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">=": operator.ge,
    ">": operator.gt,
}


class Link(NamedTuple):
    producer: str
    output: int
    reader: str
    input: int


@dataclass(frozen=True)
class Condition:
    name: str
    comparison: str
    bound: Any
    element: int = -1  # of a list; -1 is the whole

    def holds(self, node: ir.Node) -> bool:
        value = attribute(node, self.name)
        try:
            found = value if self.element == -1 else value[self.element]
            return found is not None and bool(_COMPARISONS[self.comparison](_as_stored(found), _as_stored(self.bound)))
        except (TypeError, IndexError):  # this node's attribute is missing, shorter or of another kind
            return False


@dataclass(frozen=True)
class Wanted:
    """What one description asks of a node."""

    operators: frozenset[str]  # none stands for any
    conditions: tuple[Condition, ...] = ()


@dataclass(frozen=True)
class Sketch:
    nodes: Mapping[str, Wanted]
    links: tuple[Link, ...]

    def is_connected(self, also: Sequence[set[str]] = ()) -> bool:
        """Whether the links, and these groups of nodes, join every node to the first."""
        groups = [*({link.producer, link.reader} for link in self.links), *also]
        reached = {next(iter(self.nodes))}
        while more := {name for group in groups if group & reached for name in group} - reached:
            reached |= more
        return len(reached) == len(self.nodes)


def read_sketch(descriptions: Sequence[Description]) -> Sketch:
    if not isinstance(descriptions, list | tuple) or not descriptions:
        raise InputError("A FusionPattern has nothing to match; give it a list of node descriptions.")
    nodes: dict[str, Wanted] = {}
    for entry in descriptions:
        if not isinstance(entry, Mapping) or not isinstance(entry.get("name"), str) or entry["name"] in nodes:
            raise InputError(f"Cannot read the node description {entry!r}; write a dict with a 'name' of its own.")
        nodes[entry["name"]] = _wanted(entry)
    incoming, outgoing = [], []
    for entry in descriptions:
        name = entry["name"]
        incoming += [Link(other, theirs, name, ours) for ours, other, theirs in _ports(entry, "inport", nodes)]
        outgoing += [Link(name, ours, other, theirs) for ours, other, theirs in _ports(entry, "outport", nodes)]
    links = _paired(list(dict.fromkeys(incoming)), list(dict.fromkeys(outgoing)))
    try:
        TopologicalSorter({n: [link.producer for link in links if link.reader == n] for n in nodes}).prepare()
    except CycleError as error:
        raise InputError(f"The node descriptions form the cycle {' -> '.join(error.args[1])}; remove a link.") from None
    return Sketch(nodes, links)


def describe(nodes: Sequence[ir.Node]) -> list[dict[str, Any]]:
    """The descriptions of these nodes' operators, and of the links among them."""
    found: dict[ir.Node | None, dict[str, Any]] = {
        node: {"name": node.name, "op": node.op_type, "attrs": [], "inport": [], "outport": []} for node in nodes
    }
    for node in nodes:
        for port, value in enumerate(node.inputs):
            if value is not None and (producer := found.get(value.producer())) is not None:
                producer["outport"].append([value.index(), node.name, port])
                found[node]["inport"].append([port, producer["name"], value.index()])
    return list(found.values())


def _wanted(entry: Description) -> Wanted:
    name, given = entry["name"], entry.get("op")
    for key in entry:
        if key not in _KEYS:
            raise unknown_name("key", str(key), _KEYS, f"the description of {name!r} can have {', '.join(_KEYS)}")
    operators = [given] if isinstance(given, str) else given
    if not isinstance(operators, list | tuple | set) or not operators or not all(isinstance(o, str) for o in operators):
        raise InputError(f"The description of {name!r} has the 'op' {given!r}; give an operator, a list or 'Any'.")
    conditions = tuple(_condition(name, written) for written in entry.get("attrs") or ())
    return Wanted(frozenset(() if "Any" in operators else operators), conditions)


def _condition(owner: str, written: Any) -> Condition:
    match written:
        case [str(name), str(comparison), bound] if comparison in _COMPARISONS:
            return Condition(name, comparison, bound)
        case [str(name), str(comparison), int(element), bound] if comparison in _COMPARISONS:
            return Condition(name, comparison, bound, element)
    raise InputError(
        f"Cannot read the condition {written!r} of {owner!r}; write [attribute, comparison, value] or "
        f"[attribute, comparison, index, value], with one of {' '.join(_COMPARISONS)}."
    )


def _ports(entry: Description, key: str, known: Mapping[str, Wanted]) -> list[tuple[int, str, int]]:
    ports = []
    for written in entry.get(key) or ():
        match written:
            case [int(ours), str(other), int(theirs)] if min(ours, theirs) >= ANY_PORT:
                if other not in known:
                    raise unknown_name("node description", other, known, f"correct the {key} of {entry['name']!r}")
                ports.append((ours, other, theirs))
            case _:
                raise InputError(f"Cannot read the {key} {written!r} of {entry['name']!r}; write [port, name, port].")
    return ports


def _paired(incoming: Sequence[Link], outgoing: Sequence[Link]) -> tuple[Link, ...]:
    """A link is usually written at both of its ends, and one of them may be more exact."""

    def agree(a: Link, b: Link) -> bool:
        return all(x == y or ANY_PORT in (x, y) for x, y in zip(a, b, strict=True))

    links, unpaired = [], list(outgoing)
    for link in incoming:
        if twin := next((other for other in unpaired if agree(link, other)), None):
            unpaired.remove(twin)
            link = link._replace(output=max(link.output, twin.output), input=max(link.input, twin.input))
        links.append(link)
    return (*links, *unpaired)


def _as_stored(value: Any) -> Any:
    """`value` as an ONNX attribute holds it: in single precision, in bytes, in a list."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_as_stored(item) for item in value]
    if isinstance(value, float):
        with np.errstate(over="ignore"):
            return float(np.float32(value))
    return value.encode() if isinstance(value, str) else value
