"""Taking a pattern apart: into its variants and its results, or piece by piece."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from eqfuse.egraph.patterns import (
    ANY,
    Bound,
    Call,
    Checked,
    Either,
    Followed,
    InContext,
    Omissible,
    Pattern,
    Several,
    Unlike,
)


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
        case Checked(inner) | Bound(inner) | InContext(inner):
            for variant in variants(inner):
                yield replace(pattern, inner=variant)
        case Several(parts):
            yield from map(Several, itertools.product(*map(variants, parts)))
        case _:
            yield pattern


def core(pattern: Pattern) -> Pattern:
    """`pattern` without the checks and bindings around it."""
    while isinstance(pattern, Checked | Bound | InContext):
        pattern = pattern.inner
    return pattern


def parts_of(pattern: Pattern) -> tuple[Pattern, ...]:
    """The pattern of each result."""
    return pattern.parts if isinstance(pattern, Several) else (pattern,)


def transform(pattern: Pattern, change: Callable[[Pattern], Pattern]) -> Pattern:
    """`pattern` with `change` applied to everything in it, innermost first."""

    def each(patterns: Sequence[Pattern]) -> tuple[Pattern, ...]:
        return tuple(transform(inner, change) for inner in patterns)

    match pattern:
        case Either(options):
            pattern = Either(each(options))
        case Several(parts):
            pattern = Several(each(parts))
        case Call(operands=operands):
            pattern = replace(pattern, operands=each(operands))
        case InContext(inner, Unlike() | Followed() as condition):
            pattern = InContext(
                transform(inner, change), replace(condition, pattern=transform(condition.pattern, change))
            )
        case Checked(inner) | Bound(inner) | InContext(inner) | Omissible(inner):
            pattern = replace(pattern, inner=transform(inner, change))
    return change(pattern)


def in_order(pattern: Pattern) -> Pattern:
    """`pattern` with every operand matched by position, even where an operator commutes."""
    return transform(pattern, lambda part: replace(part, ordered=True) if isinstance(part, Call) else part)
