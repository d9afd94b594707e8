"""What eqfuse knows: its rules and its targets."""

from dataclasses import dataclass

from eqfuse.backends.targets import TargetRow, list_targets
from eqfuse.rewrites import library


@dataclass(frozen=True)
class RuleRow:
    name: str
    family: str
    description: str
    enabled: bool  # by default


def rules() -> list[RuleRow]:
    """Every rule, family by family."""
    return [RuleRow(rule.name, rule.family, rule.description, rule.enabled) for rule in library.ALL]


def targets() -> list[TargetRow]:
    """Every target that has a name."""
    return list_targets()
