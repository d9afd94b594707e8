"""ATC's passes under a run's settings: the family of its chip, its switches, and the kernels that they allow."""

from collections.abc import Collection
from dataclasses import dataclass

from eqfuse.backends.ascend.catalogue import families
from eqfuse.backends.ascend.chip import Core
from eqfuse.backends.ascend.target import Ascend
from eqfuse.egraph.kernels import Target
from eqfuse.egraph.rules import RuleSet
from eqfuse.rewrites.atc import selection
from eqfuse.rewrites.atc.passes import Chips, Pass, Stage
from eqfuse.rewrites.atc.switches import ALL, Switches, SwitchSource
from eqfuse.rewrites.atc.table import PASSES

_NEAREST = {Core.COUPLED: Chips.Ascend310P, Core.BOTH: Chips.Ascend310B, Core.SEPARATED: Chips.Ascend910B}


@dataclass(frozen=True)
class Switching:
    rules: RuleSet
    switches: Switches
    warnings: tuple[str, ...]

    def limit(self, target: Target, *, emulated: bool) -> Target:
        """`target` without the kernels that the switches rule out."""
        if not self.rules.off(Pass):
            return target
        from eqfuse.rewrites.atc.gate import Switched

        passes_only = emulated or self.switches.entries.get((Stage.UB, ALL)) is False
        return Switched(target, self.rules, passes_only=passes_only)


def chips_of(target: Target) -> Chips | None:
    """The family whose passes apply. A chip of no known product has those of the nearest kind of core."""
    if not isinstance(target, Ascend):
        return None
    products = {family[0].product: Chips[name] for name, family in families().items()}
    return products.get(target.chip.product, _NEAREST[target.chip.core])


def switch(rules: RuleSet, target: Target, source: SwitchSource | None, disabled: Collection[str]) -> Switching:
    """The rules of a run on `target`, under a switch file and the names given to `--disable`."""
    chips, switches = chips_of(target), Switches()
    if source is not None:
        from eqfuse.rewrites.atc.switch_file import read_switches

        switches = read_switches(source, chips)
    warnings = [*switches.warnings, *selection.objections(switches, chips, target.name)]
    fixed = [p.name for p in PASSES if not p.switchable and (p.name in disabled or p.family in disabled)]
    if fixed and chips:
        warnings.append(selection.stay_on(fixed))
    return Switching(selection.on_chip(rules, chips, switches), switches, tuple(warnings))
