"""The passes of one run: those that its chip has, switched and ranked as the user asks."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from difflib import get_close_matches

from eqfuse.egraph.rules import RuleSet
from eqfuse.egraph.terms import Node
from eqfuse.rewrites.atc.passes import Chips, Pass
from eqfuse.rewrites.atc.pieces import is_depthwise
from eqfuse.rewrites.atc.switches import ALL, REQUANT_PASSES, Switches
from eqfuse.rewrites.atc.table import PASSES, SPELLINGS

_IGNORES_THE_FILE = ("ConstToAttrPass", "QuantProcessFusionPass")  # endings of names that are not in our table
MAY_IGNORE_THE_FILE = ("TbeCommonRules0FusionPass", "TbeCommonRules2FusionPass")


def on_chip(rules: RuleSet, chips: Chips | None, switches: Switches) -> RuleSet:
    """`rules` with only this family's passes. A pass that is off takes the rules that it names with it."""
    others = tuple(rule for rule in rules.known if not isinstance(rule, Pass))
    passes = [replace(p, chips=chips, priority=switches.priority(p)) for p in PASSES if chips and chips in p.chips]
    off = [p for p in passes if p.switchable and (switches.state(p) is False or p.name not in rules.enabled)]
    enabled = rules.enabled.difference(SPELLINGS).union(atc_pass.name for atc_pass in passes)
    return RuleSet((*others, *passes), enabled.difference(*((p.name, *p.rules, *p.detours) for p in off)))


def without_passes(rules: RuleSet) -> RuleSet:
    others = tuple(rule for rule in rules.known if not isinstance(rule, Pass))
    return RuleSet(others, rules.enabled.difference(SPELLINGS))


def objections(switches: Switches, chips: Chips | None, target: str) -> Iterator[str]:
    """Warnings about entries that will not do what they seem to."""
    source = switches.source
    if chips is None:
        if switches.entries or switches.priorities:
            yield f"{source} has no effect on the target {target}, which is no Ascend chip."
        return
    asked = [*switches.entries, *switches.priorities]
    for name in dict.fromkeys(name for _, name in asked if name != ALL and name not in SPELLINGS):
        if name.endswith(_IGNORES_THE_FILE):
            if not all(on for (_, named), on in switches.entries.items() if named == name):
                yield f"{source}: ATC does not let {name} be switched off."
        else:
            nearest = get_close_matches(name, SPELLINGS, n=1, cutoff=0.5)
            guess = f" (did you mean {nearest[0]}?)" if nearest else ""
            yield f"{source}: eqfuse knows no pass named {name}{guess}, so that entry has no effect here."
    for stage, name in asked:
        if (known := SPELLINGS.get(name)) and stage is not known.stage and (known.stage, name) not in asked:
            yield f"{source}: {name} has no effect under {stage}; it belongs under {known.stage}."
    for atc_pass in PASSES:
        if chips not in atc_pass.chips and switches.named(atc_pass):
            yield f"{source}: {target} does not have {atc_pass.name}, so switching it on has no effect."
    off = [atc_pass for atc_pass in PASSES if chips in atc_pass.chips and switches.state(atc_pass) is False]
    if fixed := [atc_pass.name for atc_pass in off if not atc_pass.switchable]:
        yield f"{source}: {stay_on(fixed)}"
    if doubtful := [atc_pass.name for atc_pass in off if atc_pass.name in MAY_IGNORE_THE_FILE]:
        yield f"{source}: eqfuse switches off {' and '.join(doubtful)}, but current ATC may ignore this."


def stay_on(names: list[str]) -> str:
    return f"{', '.join(names)} cannot be switched off, and {'stays' if len(names) == 1 else 'stay'} on."


def depthwise_objections(rules: RuleSet, nodes: Iterable[Node]) -> Iterator[str]:
    for name in (atc_pass.name for atc_pass in rules.off(Pass) if atc_pass.name in REQUANT_PASSES):
        if conv := next(filter(is_depthwise, nodes), None):
            where = f" ({conv.sources[0]})" if conv.sources else ""
            yield f"{name} is off, but ATC needs it on for a model with a depthwise Conv{where}; switch it on."
