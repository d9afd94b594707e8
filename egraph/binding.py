"""Fitting a pattern to nodes, by backtracking. It completes egglog's answers, and searches small graphs unaided."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from eqfuse.egraph.patterns import Bound, Call, Checked, Either, Omissible, Pattern, Rest, Var
from eqfuse.egraph.rules import Match
from eqfuse.egraph.terms import ABSENT, Node, Value


class Site(NamedTuple):
    """A node as one operator of a pattern reads it."""

    node: Node
    mirrored: bool  # its two operands are read in the other order


class _State(NamedTuple):
    bindings: Mapping[str, Any]
    nodes: tuple[Node, ...]  # in the pattern's prefix order


_Sites: TypeAlias = Callable[[Value, int], Iterable[Site]]
"""The sites that may compute a value, for the operator at this place in the pattern's prefix order."""

_START = _State({}, ())


def sites_of(node: Node) -> list[Site]:
    operator, inputs = node.op.operator, node.inputs
    commutes = operator is not None and operator.commutative and len(inputs) == 2 and inputs[0] is not inputs[1]
    return [Site(node, False), Site(node, True)] if commutes else [Site(node, False)]


def match_sites(variant: Pattern, root: Value, sites: Sequence[Site]) -> Match | None:
    """The match of a pattern without alternatives whose operators lie on `sites`, in prefix order."""
    state = next(_fit(variant, root, _START, lambda _, place: sites[place : place + 1]), None)
    return None if state is None else Match(root, state.nodes, state.bindings)


def matches_at(pattern: Pattern, node: Node, makers: Callable[[Value], Iterable[Node]]) -> Iterator[Match]:
    """Every match whose outermost operator is `node`. `makers` gives the nodes that may compute a value."""

    def sites(value: Value, place: int) -> list[Site]:
        return [site for maker in (makers(value) if place else [node]) for site in sites_of(maker)]

    for root in node.outputs:
        for state in _fit(pattern, root, _START, sites):
            if state.nodes:
                yield Match(root, state.nodes, state.bindings)


def _fit(pattern: Pattern, value: Value, state: _State, sites: _Sites) -> Iterator[_State]:
    if value is ABSENT:
        if isinstance(pattern, Omissible):
            yield state
    elif isinstance(pattern, Var):
        if (assigned := _assign(state, pattern, value)) is not None:
            yield assigned
    elif isinstance(pattern, Call):
        for site in sites(value, len(state.nodes)):
            if pattern.head.fits(site.node.op):
                yield from _fit_call(pattern, site, state, sites)
    elif isinstance(pattern, Checked):
        if pattern.check(value):
            yield from _fit(pattern.inner, value, state, sites)
    elif isinstance(pattern, Bound):
        if (assigned := _assign(state, pattern.variable, value)) is not None:
            yield from _fit(pattern.inner, value, assigned, sites)
    elif isinstance(pattern, Omissible):
        yield from _fit(pattern.inner, value, state, sites)
    elif isinstance(pattern, Either):
        for option in pattern.options:
            yield from _fit(option, value, state, sites)
    else:
        raise TypeError("`rest` can only be an operator's last operand")


def _fit_call(pattern: Call, site: Site, state: _State, sites: _Sites) -> list[_State]:
    node, operands = site.node, pattern.operands
    inputs = node.inputs[::-1] if site.mirrored else node.inputs
    found: list[tuple[Var, object]] = [(variable, node.op.attrs.get(key)) for key, variable in pattern.attrs]
    if pattern.node is not None:
        found.append((pattern.node, node))
    if operands and isinstance(last := operands[-1], Rest):
        operands = operands[:-1]
        found.append((last.variable, inputs[len(operands) :]))
    elif len(inputs) > len(operands):
        return []
    state = _State(state.bindings, (*state.nodes, node))
    for variable, item in found:
        if (assigned := _assign(state, variable, item)) is None:
            return []
        state = assigned
    states = [state]
    for i, operand in enumerate(operands):
        value = inputs[i] if i < len(inputs) else ABSENT
        if not (states := [after for before in states for after in _fit(operand, value, before, sites)]):
            break
    return states


def _assign(state: _State, variable: Var, item: object) -> _State | None:
    if not variable.name:
        return state
    if variable.name in state.bindings:
        return state if state.bindings[variable.name] == item else None
    return _State({**state.bindings, variable.name: item}, state.nodes)
