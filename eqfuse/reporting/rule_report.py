"""What became of users' rules and of forced ones, for the report."""

from collections.abc import Hashable
from typing import Any

from eqfuse.constraints import offers
from eqfuse.egraph.rules import KernelRule, Refused, Switch
from eqfuse.run import Run


def refusals_of(rule: Switch, run: Run) -> list[Refused]:
    """Each match that a rule did not take, once for each place and reason."""
    found = [*run.partitioned.refused, *(refused for outcome in run.outcomes for refused in outcome.saturation.refused)]
    if isinstance(rule, KernelRule) and rule.name in run.settings.rules.enabled:
        found = [o for outcome in run.outcomes for o in offers(rule, outcome.candidates) if isinstance(o, Refused)]
    distinct: dict[Hashable, Refused] = {}
    for refused in (refused for refused in found if refused.rule == rule.name):
        distinct.setdefault((frozenset(refused.names), refused.gate, refused.reason), refused)
    return list(distinct.values())


def user_rules(run: Run) -> dict[str, Any]:
    return {
        rule.name: {"origin": rule.origin, "refused": [refused.as_json() for refused in refusals_of(rule, run)]}
        for rule in run.settings.rules.known
        if rule.origin and rule.name in run.settings.rules.enabled
    }


def forcing(run: Run) -> dict[str, Any] | None:
    if run.unforced_cost is None:
        return None
    return {
        "rules": [rule.name for rule in run.settings.rules.known if rule.forced],
        "unforced_cost": run.unforced_cost,
        "extra_cost": run.cost - run.unforced_cost,
    }
