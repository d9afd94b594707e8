"""Why a run knows no rule of some name."""

from difflib import get_close_matches

from eqfuse.egraph.errors import InputError
from eqfuse.egraph.rules import RuleSet
from eqfuse.explaining.answers import Answer, shortened
from eqfuse.extensions.passes import PATH_VARIABLE, Passes, load_passes
from eqfuse.rewrites import library

_DECORATORS = "@rule, @kernel_rule or @composite; a GE pass needs @register_fusion_pass or @register_decompose_pass"


def not_loaded(name: str, reason: str) -> Answer:
    return _answer(name, "not loaded", reason)


def not_found(name: str, rules: RuleSet, passes: Passes) -> Answer:
    if any(rule.name == name for rule in library.ALL):
        return _answer(name, "switched off", "It is a pass of ATC, and this target or strategy has no such pass.")
    sources = load_passes(passes)
    if members := [rule.name for rule in rules.known if rule.family == name]:
        raise InputError(f"{name!r} is a family of rules; ask about one of {shortened(members)}.")
    nearest = get_close_matches(name, [rule.name for rule in rules.known], n=1)
    guess = f" Did you mean {nearest[0]}?" if nearest else ""
    for source in sources:
        if source.module is not None and name in vars(source.module):
            registered = shortened(rule.name for rule in source.rules) or "nothing"
            reason = f"{source.name} defines {name}, but registers {registered}. A rule needs {_DECORATORS}."
            return _answer(name, "not registered", reason)
    if empty := [source.name for source in sources if not source.rules]:
        reason = f"{shortened(empty)} ran, but registered no rule. A rule needs {_DECORATORS}."
        return _answer(name, "not registered", reason)
    if not sources:
        return not_loaded(name, f"No file was loaded: --passes is not given and {PATH_VARIABLE} is not set.{guess}")
    loaded = "; ".join(f"{source.name} with {shortened(rule.name for rule in source.rules)}" for source in sources)
    return not_loaded(name, f"No file that was loaded has it. Loaded: {loaded}.{guess}")


def _answer(name: str, verdict: str, reason: str) -> Answer:
    return Answer({"name": name, "verdict": verdict, "reason": reason}, [f"rule {name}: {verdict}", f"  {reason}"])
