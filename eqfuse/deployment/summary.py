"""The report's `atc` section in a few lines, for the terminal."""

from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any

_MOST_FUSIONS = 5


def rows_of(section: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Labels and their texts."""
    original, output, optimum = section["original"], section["output"], section["unrestricted"]
    free = "unrestricted optimum" if section["unrestricted_status"] == "optimal" else "best unrestricted plan found"
    yield "predicted time", f"{original:,.1f} us: ATC on the original (ATC is emulated, here and below)"
    yield "", f"{output:,.1f} us: ATC on this output{_ratio(original, output)}, which you can deploy"
    yield "", f"{optimum:,.1f} us: {free}{_ratio(original, optimum)}"
    for index, fusion in enumerate(section["gap"][:_MOST_FUSIONS]):
        yield "ATC lacks" * (not index), f"{fusion['saving']:,.1f} us: {fusion['count']} x {_chain(fusion['ops'])}"
    if more := len(section["gap"][_MOST_FUSIONS:]):
        yield "", f"and {more} more, which --report lists"
    yield "switched off", " ".join(section["switched_off"]) or "no further pass"
    for note in section["notes"]:
        yield "note", note


def _ratio(before: float, after: float) -> str:
    return f" ({before / after:.2f}x)" if after else ""


def _chain(ops: list[str]) -> str:
    runs = ((name, len(list(run))) for name, run in groupby(ops))
    return " + ".join(name if count == 1 else f"{count} {name}" for name, count in runs)
