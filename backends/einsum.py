"""An Einsum as a chip runs it: Transposes around a batched matrix product."""

from collections.abc import Sequence

from eqfuse.egraph import equations
from eqfuse.egraph.building import placeholder
from eqfuse.egraph.normal_form import normalise
from eqfuse.egraph.terms import Node, Value


def with_transposes(node: Node) -> list[Node]:
    """Nodes that give `node`'s result from its operands, and whose Einsum has its axes in the order of a MatMul."""
    terms, result = equations.parse(node["equation"])
    if len(terms) != 2 or any(len(set(term)) < len(term) for term in (*terms, result)):
        return [node]
    left, right = terms
    batch = [letter for letter in left if letter in right and letter in result]
    inner = [letter for letter in left if letter in right and letter not in result]
    rows = [letter for letter in left if letter not in right]
    columns = [letter for letter in right if letter not in left]
    wanted = batch + rows + inner, batch + inner + columns
    # A constant is rearranged before the model runs.
    orders = [list(term) if x.const else order for x, term, order in zip(node.inputs, terms, wanted, strict=True)]
    made = [letter for letter in batch + rows + columns if letter in result]

    nodes, factors = [], []
    for value, term, order in zip(node.inputs, terms, orders, strict=True):
        factors.append(_arranged(value, term, order))
        if list(term) != order:
            nodes.append(_transpose(value, term, order, factors[-1]))
    product = _arranged(node.output, result, made)
    equation = f"{''.join(orders[0])},{''.join(orders[1])}->{''.join(made)}"
    nodes.append(_node("Einsum", factors, product, equation=equation))
    if list(result) != made:
        nodes.append(_transpose(product, made, result, node.output))
    return nodes


def _arranged(value: Value, letters: Sequence[str], order: list[str]) -> Value:
    if list(letters) == order:
        return value
    return placeholder(value.dtype, (value.sizes[letters.index(letter)] for letter in order))


def _transpose(source: Value, letters: Sequence[str], order: Sequence[str], result: Value) -> Node:
    return _node("Transpose", [source], result, perm=[letters.index(letter) for letter in order])


def _node(name: str, inputs: Sequence[Value], result: Value, **attrs: object) -> Node:
    return Node(normalise(name, inputs, attrs)[0], tuple(inputs), (result,))
