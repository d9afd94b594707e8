"""The chips that ship with eqfuse."""

import tomllib
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from eqfuse.backends.ascend.chip import Chip, Core
from eqfuse.backends.ascend.chip_file import read_chip_file

FITTED = Path(__file__).with_name("fitted")


@cache
def families() -> Mapping[str, tuple[Chip, ...]]:
    """The chips of each family. A family has the name that a platform file gives as `Short_SoC_version`."""
    table = tomllib.loads(Path(__file__).with_name("chips.toml").read_text(encoding="utf-8"))
    found = {}
    for name, family in table["families"].items():
        shared = {**table["all"], **table["families"].get(family.get("like"), {}), **family}
        shared.pop("like", None)
        found[name] = tuple(_chip(chip, **{**shared, **own}) for chip, own in shared.pop("chips").items())
    return found


@cache
def chips() -> Mapping[str, Chip]:
    return {chip.name: chip for family in families().values() for chip in family}


def _chip(name: str, *, tuned_as: str, core: str, tuning: Mapping[str, float] | None = None, **figures: Any) -> Chip:
    fitted = _fitted(tuned_as)
    calibration = fitted.calibration if name == tuned_as else f"derived from {tuned_as}"
    own = replace(fitted.tuning, **tuning or {})
    return Chip(name, core=Core(core), **figures, tuning=own, calibration=calibration)


@cache
def _fitted(name: str) -> Chip:
    return read_chip_file(FITTED / f"{name}.toml")
