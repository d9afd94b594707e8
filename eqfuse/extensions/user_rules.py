"""Taking in a user's rule: mistakes that would make it silently never match are refused, and its code is guarded."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from eqfuse.egraph.errors import InputError, unknown_name
from eqfuse.egraph.normal_form import NEWEST, attribute_types, takes_axes
from eqfuse.egraph.operators import OPERATORS
from eqfuse.egraph.patterns import Bound, Call, Checked, Pattern, Rest, Several, Var
from eqfuse.egraph.rules import PatternRule, Rule
from eqfuse.egraph.terms import Refusal, Value
from eqfuse.egraph.variants import core, parts_of, transform, variants
from eqfuse.extensions.user_files import reporting

_AnyRule = TypeVar("_AnyRule", bound=PatternRule)
_ALWAYS_THERE = ("root", "node", "match", "graph", "trail", "matches", "forced")


def admit(rule: _AnyRule, family: str = "user") -> _AnyRule:
    """The rule as a run uses it. An adapter may have set its `origin`; otherwise that is where its function stands."""
    code = getattr(inspect.unwrap(rule.function), "__code__", None)
    origin = rule.origin or (f"{code.co_filename}:{code.co_firstlineno}" if code else rule.name)
    where = f"the rule {rule.name} at {origin}"
    check_pattern(rule.pattern, where)
    known = [*_variables(rule.pattern), *_ALWAYS_THERE]
    for name in inspect.signature(rule.function).parameters:
        if name not in known:
            raise unknown_name(f"variable in {where}", name, known, "name each parameter after one of its pattern's")

    def guarded(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def run(*arguments: Any) -> Any:
            with reporting(f"the rule {rule.name}", origin.rpartition(":")[0]):
                return function(*arguments)

        return run

    def guard(part: Pattern) -> Pattern:
        if isinstance(part, Checked):
            return replace(part, check=guarded(part.check))
        if isinstance(part, Call):
            attrs = tuple((key, guarded(wanted) if callable(wanted) else wanted) for key, wanted in part.head.attrs)
            return replace(part, head=replace(part.head, attrs=attrs))
        return part

    function = _returning_values(guarded(rule.function), where) if isinstance(rule, Rule) else guarded(rule.function)
    return replace(rule, origin=origin, family=family, pattern=transform(rule.pattern, guard), function=function)


def check_pattern(pattern: Pattern, where: str) -> None:
    if not isinstance(pattern, Pattern) or not all(
        isinstance(core(part), Call) for variant in variants(pattern) for part in parts_of(variant)
    ):
        raise InputError(f"The pattern of {where} does not start with an operator; write it as in Relu(x).")

    def check(part: Pattern) -> Pattern:
        if isinstance(part, Call):
            _check_attributes(part, where)
            if any(isinstance(operand, Rest) for operand in part.operands[:-1]):
                raise InputError(f"The pattern of {where} has operands after `rest`; make it the last one.")
            if any(isinstance(core(operand), Several) for operand in part.operands):
                raise InputError(f"The pattern of {where} has `outputs` as an operand; put it around the whole.")
        return part

    transform(pattern, check)
    reached, *apart = map(_variables, parts_of(pattern))
    while linked := [names for names in apart if names & reached]:
        reached, apart = reached.union(*linked), [names for names in apart if names not in linked]
    if apart:
        raise InputError(f"The outputs of {where} share no variable, so any two would match; connect them by one.")


def _check_attributes(call: Call, where: str) -> None:
    head = call.head
    if head.domain or head.loose or not head.names <= OPERATORS.keys():
        return
    known = {key for name in head.names for key in attribute_types(name, NEWEST)}
    known.update("split" if name == "Split" else "axes" for name in head.names if name == "Split" or takes_axes(name))
    for key, _ in (*head.attrs, *call.attrs, *call.from_end):
        if key not in known:
            what = f"attribute of {' or '.join(sorted(head.names))}"
            raise unknown_name(what, key, known, f"correct the pattern of {where}")


def _variables(pattern: Pattern) -> set[str]:
    found: list[Var | None] = []

    def collect(part: Pattern) -> Pattern:
        if isinstance(part, Call):
            found.extend([part.node, *(variable for _, variable in part.attrs)])
        elif isinstance(part, Var | Bound | Rest):
            found.append(part if isinstance(part, Var) else part.variable)
        return part

    transform(pattern, collect)
    return {variable.name for variable in found if variable is not None and variable.name}


def _returning_values(function: Callable[..., Any], where: str) -> Callable[..., Any]:
    @functools.wraps(function)
    def run(*arguments: Any) -> Any:
        outcome = function(*arguments)
        if outcome is None or outcome is False or isinstance(outcome, Value | Refusal):
            return outcome
        items = [*outcome, *outcome.values()] if isinstance(outcome, Mapping) else outcome
        if not isinstance(items, Sequence) or not all(isinstance(item, Value) for item in items):
            what = "a pattern" if isinstance(outcome, Pattern) else f"a {type(outcome).__name__}"
            raise InputError(
                f"In {where}, the function returned {what}; build a value from its parameters, or decline."
            )
        return outcome

    return run
