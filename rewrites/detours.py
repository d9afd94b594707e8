"""Nodes that no kernel needs, because their class has the same operator on a more direct route.

A detour reads its operand through one more view or Expand, computes a shape that the other has as a constant, or
copies what is only a view. Growing kernels over both would multiply their number at every view, for nothing.
"""

from eqfuse.egraph.ancestry import Ancestry
from eqfuse.egraph.operators import Kind
from eqfuse.egraph.terms import Node, Value


def direct_makers(ancestry: Ancestry) -> dict[Value, list[Node]]:
    """The makers of each class but for detours, and without the classes that only detours read."""
    direct: dict[Value, list[Node]] = {}
    pending = list(ancestry.outputs)
    while pending:
        if (value := pending.pop()) not in direct and value in ancestry.makers:
            nodes = ancestry.makers[value]
            direct[value] = [node for node in nodes if not any(_bypasses(ancestry, other, node) for other in nodes)]
            pending += [operand for node in direct[value] for operand in node.operands]
    return {value: direct[value] for value in ancestry.makers if value in direct}


def inner_makers(makers: list[Node]) -> list[Node]:
    """Those of a class's makers that a kernel may go on from. A Split that stands for Slices only ever ends one."""
    sliced = {node.inputs[0] for node in makers if node.name == "Slice"}
    return [node for node in makers if node.kind.fuses and not (node.name == "Split" and node.inputs[0] in sliced)]


def _only_rearranges(node: Node) -> bool:
    return node.kind is Kind.VIEW or (node.kind is Kind.MOVEMENT and node.name == "Expand")


def _bypasses(ancestry: Ancestry, short: Node, long: Node) -> bool:
    if short.kind is Kind.VIEW and long.kind is Kind.MOVEMENT and len(long.outputs) == 1:
        return short.inputs[0] is long.inputs[0] and all(operand.const for operand in short.inputs[1:])
    if short is long or not short.kind.fuses or short.kind is not long.kind:
        return False
    if _only_rearranges(short) and _only_rearranges(long):
        if any(operand.const is None for operand in short.inputs[1:]):
            return short.inputs[1:] == long.inputs[1:] and short.inputs[0] in _sources(ancestry, long.inputs[0])
        if short.inputs[0] is long.inputs[0]:
            return short.id < long.id or any(operand.const is None for operand in long.inputs[1:])
        return short.inputs[0] in _sources(ancestry, long.inputs[0])
    if short.op.key != long.op.key or len(short.inputs) != len(long.inputs) or short.inputs == long.inputs:
        return False
    return all(a is b or a in _sources(ancestry, b) for a, b in zip(short.inputs, long.inputs, strict=True))


def _sources(ancestry: Ancestry, value: Value) -> list[Value]:
    """The older classes of which `value` is nothing but a view or an Expand."""
    sources = []
    while (makers := ancestry.makers.get(value)) and all(map(_only_rearranges, makers)):
        older = min((node.inputs[0] for node in makers), key=lambda operand: operand.id)
        if older.id >= value.id:
            break
        sources += [node.inputs[0] for node in makers if node.inputs[0].id < value.id]
        value = older
    return sources
