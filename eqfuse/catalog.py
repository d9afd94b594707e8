"""What eqfuse knows: its rules and its targets."""

from dataclasses import dataclass

from eqfuse.backends.targets import TargetRow, list_targets
from eqfuse.egraph.rules import Switch
from eqfuse.rewrites import library
from eqfuse.rewrites.atc.passes import Pass


@dataclass(frozen=True)
class RuleRow:
    name: str
    family: str
    description: str
    enabled: bool  # by default


def rules() -> list[RuleRow]:
    """Every rule, family by family."""
    return [RuleRow(rule.name, rule.family, _described(rule), rule.enabled) for rule in library.ALL]


def _described(rule: Switch) -> str:
    return f"{rule.description} ({'; '.join(rule.remarks())})" if isinstance(rule, Pass) else rule.description


def targets() -> list[TargetRow]:
    """Every target that has a name."""
    return list_targets()
