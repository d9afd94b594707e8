"""The pattern language. `ops` has the operators; here are the variables, constraints and alternatives.

    x, w, b, conv = variables("x w b conv")
    Relu(Conv(x, constant(w), optional(b), group=1).named(conv))

A variable matches any value, or any attribute, and the same one wherever it occurs. A number matches a constant
whose elements all equal it. Attributes that a pattern leaves out are free. Commutative operators match both ways.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from eqfuse.egraph.operators import OPERATORS, Operator
from eqfuse.egraph.terms import Op, Value


class Pattern:
    def __or__(self, other: Pattern) -> Pattern:
        return Either((self, other))

    def where(self, check: Callable[[Value], object]) -> Pattern:
        """This pattern, on a value that passes `check`."""
        return Checked(self, check)

    def bound(self, variable: Var) -> Pattern:
        """This pattern, with the value that it matches in `variable`."""
        return Bound(self, variable)


@dataclass(frozen=True)
class Var(Pattern):
    name: str


@dataclass(frozen=True)
class Either(Pattern):
    options: tuple[Pattern, ...]


@dataclass(frozen=True)
class Checked(Pattern):
    inner: Pattern
    check: Callable[[Value], object]


@dataclass(frozen=True)
class Bound(Pattern):
    inner: Pattern
    variable: Var


@dataclass(frozen=True)
class Omissible(Pattern):
    inner: Pattern


@dataclass(frozen=True)
class Rest(Pattern):
    variable: Var


@dataclass(frozen=True)
class Head:
    """What a pattern asks of an op: one of these operators, with these attributes."""

    names: frozenset[str]
    attrs: tuple[tuple[str, Any], ...] = ()
    domain: str = ""

    def fits(self, op: Op) -> bool:
        if op.name not in self.names or op.domain != self.domain:
            return False
        if op.operator is None and not op.domain and op.name in OPERATORS:
            return False  # a known operator that has no normal form here
        return all(op.attrs.get(key) == value for key, value in self.attrs)


@dataclass(frozen=True)
class Call(Pattern):
    head: Head
    operands: tuple[Pattern, ...]
    attrs: tuple[tuple[str, Var], ...] = ()
    node: Var | None = None

    def named(self, variable: Var) -> Call:
        """This pattern, with the node that it matches in `variable`."""
        return replace(self, node=variable)


ANY = Var("")
"""Matches any value and binds nothing."""


def variables(names: str) -> tuple[Var, ...]:
    return tuple(Var(name) for name in names.split())


def constant(pattern: Pattern = ANY) -> Pattern:
    """A value that is known ahead of time."""
    return pattern.where(_is_constant)


def _is_constant(value: Value) -> bool:
    return value.const is not None


def optional(pattern: Pattern) -> Pattern:
    """An input that may be left out; its variables are then None."""
    return Omissible(pattern)


def rest(variable: Var = ANY) -> Pattern:
    """All the remaining inputs, as a tuple."""
    return Rest(variable)


def maybe(wrap: Callable[[Pattern], Pattern], inner: Pattern) -> Pattern:
    """`wrap(inner)` or plain `inner`: a node that may be missing."""
    return wrap(inner) | inner


def repeat(wrap: Callable[[Pattern], Pattern], inner: Pattern, *, most: int, least: int = 0) -> Pattern:
    """`wrap` applied to `inner` from `least` to `most` times: a chain of nodes."""
    pattern = inner
    for _ in range(most - least):
        pattern = wrap(pattern) | inner
    for _ in range(least):
        pattern = wrap(pattern)
    return pattern


def uniform(value: Value) -> float | None:
    """The one number that fills a small constant, if there is one."""
    const = value.const
    if const is None or not const.at_hand or not const.size or const.dtype.is_string():
        return None
    array = const.array()
    first = array.flat[0]
    return first.item() if const.size == 1 or (array == first).all() else None


def equals(value: Value, number: float) -> bool:
    """Whether `value` is filled with `number`. One that its type cannot hold exactly may be off by two roundings."""
    found = uniform(value)
    if found is None or found == number or not value.dtype.is_floating_point():
        return found == number
    if float(np.float16(min(abs(number), 2.0**15))) == abs(number):
        return False
    return abs(found - number) <= 2 * 2.0**-value.dtype.mantissa_bitwidth * abs(number)


def number(expected: float) -> Pattern:
    return ANY.where(lambda value: equals(value, expected))


def call(names: frozenset[str], operands: Sequence[Pattern | float], attrs: dict[str, Any], domain: str = "") -> Call:
    fixed = tuple((k, tuple(v) if isinstance(v, list) else v) for k, v in attrs.items() if not isinstance(v, Var))
    return Call(
        Head(names, fixed, domain),
        tuple(operand if isinstance(operand, Pattern) else number(operand) for operand in operands),
        tuple((key, value) for key, value in attrs.items() if isinstance(value, Var)),
    )


def any_of(*names: str, where: Callable[[Operator], object] | None = None) -> Callable[..., Call]:
    """Stands for any of the operators named, or for any in the table that passes `where`."""
    chosen = frozenset(names) | {name for name, operator in OPERATORS.items() if where and where(operator)}
    return lambda *operands, **attrs: call(chosen, operands, attrs)


def variants(pattern: Pattern) -> Iterator[Pattern]:
    """The patterns without alternatives that together match what `pattern` does."""
    match pattern:
        case Either(options):
            for option in options:
                yield from variants(option)
        case Call(operands=operands):
            for choice in itertools.product(*map(variants, operands)):
                yield replace(pattern, operands=choice)
        case Omissible(inner):
            for variant in variants(inner):
                yield variant if isinstance(core(variant), Call) else Omissible(variant)
            if any(isinstance(core(variant), Call) for variant in variants(inner)):
                yield Omissible(ANY.where(lambda value: False))
        case Checked(inner) | Bound(inner):
            for variant in variants(inner):
                yield replace(pattern, inner=variant)
        case _:
            yield pattern


def core(pattern: Pattern) -> Pattern:
    """`pattern` without the checks and bindings around it."""
    while isinstance(pattern, Checked | Bound):
        pattern = pattern.inner
    return pattern
