"""What a user asks of ATC's passes, whether by a file, by `--optimization_switch` or by `--oo_level`."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from eqfuse.rewrites.atc.passes import Chips, Pass, Stage
from eqfuse.rewrites.atc.table import SPELLINGS

ALL = "ALL"
BANDS = {"Top": range(1000), "Main": range(1000, 2000), "Down": range(2000, 3000)}

_ACCURACY = (
    "ConvConcatFusionPass",
    "SplitConvConcatFusionPass",
    "TbeEltwiseQuantFusionPass",
    "TbeConvDequantVaddReluQuantFusionPass",
    "TbeConvDequantVaddReluFusionPass",
    "TbeConvDequantQuantFusionPass",
    "TbeDepthwiseConvDequantFusionPass",
    "TbeFullyconnectionElemwiseDequantFusionPass",
    "TbeConv2DAddMulQuantPass",
    "TbePool2dQuantFusionPass",
    "TbeCommonRules0FusionPass",
    "TbeCommonRules2FusionPass",
)
REQUANT_PASSES = ("V100RequantFusionPass", "V200RequantFusionPass")


@dataclass(frozen=True)
class Switches:
    """Names are as the user spelt them, and those that eqfuse does not know are kept for ATC."""

    source: str = "the fusion switches"  # for messages
    entries: Mapping[tuple[Stage, str], bool] = field(default_factory=dict)
    priorities: Mapping[tuple[Stage, str], int] = field(default_factory=dict)
    kept_at_o1: tuple[str, ...] = ()  # the file's `ExceptionalPassOfO1Level`
    warnings: tuple[str, ...] = ()  # about how they were written

    def state(self, atc_pass: Pass) -> bool | None:
        """Whether they ask for the pass, or None if they are silent. Its name beats `ALL`."""
        named = self.named(atc_pass)
        return self.entries.get((atc_pass.stage, ALL)) if named is None else named

    def named(self, atc_pass: Pass) -> bool | None:
        return next((self.entries[key] for key in _keys(atc_pass) if key in self.entries), None)

    def priority(self, atc_pass: Pass) -> int:
        return next((self.priorities[key] for key in _keys(atc_pass) if key in self.priorities), atc_pass.priority)

    def updated(self, states: Mapping[str, bool]) -> Switches:
        """These switches with some passes set anew, under whichever of their names they had."""
        entries = dict(self.entries)
        for name, on in states.items():
            known = SPELLINGS.get(name)
            keys = [key for key in _keys(known) if key in entries] if known else []
            entries.update(dict.fromkeys(keys or [(stage, name) for stage in stages_of(name)], on))
        return replace(self, entries=entries)

    def at_o1(self) -> Switches:
        """Under `--oo_level=O1`: every pass is off that is not asked for by name."""
        kept = {name: True for name in self.kept_at_o1 if all(name != named for _, named in self.entries)}
        return self.updated({ALL: False, **kept})

    def text(self) -> str:
        """A switch file that ATC reads."""
        document: dict[str, Any] = {"Switch": {stage.value: {} for stage in Stage}}
        for (stage, name), on in self.entries.items():
            document["Switch"][stage][name] = "on" if on else "off"
        for (stage, name), priority in self.priorities.items():
            band = next(band for band, numbers in BANDS.items() if priority in numbers)
            document.setdefault("Priority", {}).setdefault(stage.value, {}).setdefault(band, {})[name] = str(priority)
        if self.kept_at_o1:
            document["ExceptionalPassOfO1Level"] = self.kept_at_o1
        return json.dumps(document, indent=4, ensure_ascii=False) + "\n"


SwitchSource: TypeAlias = str | os.PathLike[str] | Switches


def stages_of(name: str) -> Iterable[Stage]:
    """Where an entry that names no section belongs."""
    return [SPELLINGS[name].stage] if name in SPELLINGS else Stage


def accuracy_preset(chips: Chips | None) -> Switches:
    """The passes that ATC's manual has users switch off, to compare a quantised model with its original."""
    requant = [name for name in REQUANT_PASSES if chips and chips in SPELLINGS[name].chips]
    return Switches("preset:accuracy").updated(dict.fromkeys([*requant, *_ACCURACY], False))


def _keys(atc_pass: Pass) -> list[tuple[Stage, str]]:
    return [(atc_pass.stage, name) for name in (atc_pass.name, *atc_pass.aliases)]
