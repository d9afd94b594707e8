"""Where the sign of a zero matters. -0.0 equals 0.0 until something is divided by it, and then infinities differ."""

from weakref import WeakKeyDictionary

from eqfuse.egraph.graph import EGraph
from eqfuse.egraph.lifting import bodies_of
from eqfuse.egraph.operators import Kind
from eqfuse.egraph.patterns import uniform
from eqfuse.egraph.terms import Node, Value

_known: WeakKeyDictionary[EGraph, set[Value]] = WeakKeyDictionary()


def sign_of_zero_matters(graph: EGraph, value: Value) -> bool:
    """Whether a zero in `value` can reach a divisor with its sign."""
    if not value.dtype.is_floating_point():
        return False
    if graph not in _known:
        _known[graph] = _feeding_divisors(graph)
    return value in _known[graph] or any(v in _known[graph] for node in value.nodes for v in _made_from(node))


def _made_from(node: Node) -> list[Value]:
    """The values that a rule was rewriting when it made `node`."""
    return [] if node.derivation is None else [value for old in node.derivation.matched for value in old.outputs]


def _feeding_divisors(graph: EGraph) -> set[Value]:
    found: set[Value] = set()
    pending = [value for node in graph.nodes.values() for value in _divisors(node)]
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            pending += [operand for node in value.nodes if _passes_sign(node) for operand in node.operands]
    return found


def _divisors(node: Node) -> tuple[Value, ...]:
    match node.name:
        case "Div":
            return node.inputs[1:]
        case "Reciprocal":
            return node.inputs
        case "Pow" if (exponent := uniform(node.inputs[1])) is None or exponent < 0:
            return node.inputs[:1]
    return node.inputs if bodies_of(node.op.attrs) else ()


def _passes_sign(node: Node) -> bool:
    if node.name in ("Add", "Sub") and any(uniform(value) for value in node.inputs):
        return False  # as with an epsilon, a zero operand leaves the constant
    return node.kind is not Kind.CUBE and node.name not in ("Abs", "Exp", "Sigmoid", "Softmax", "Cos", "Shape")
