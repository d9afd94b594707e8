"""The lines that the `onnxruntime` target adds to the summary."""

from collections.abc import Callable, Mapping
from typing import Any


def measured_rows(section: Mapping[str, Any], microseconds: Callable[[float], str]) -> list[tuple[str, str]]:
    timing, race = section["timing"], section["race"]
    sources = f"{timing['timed']} timed in {timing['seconds']:.1f} s, {timing['cached']} from the cache"
    if timing["over_budget"]:
        sources += f", {timing['over_budget']} left untimed when the budget ran out"
    if timing["estimated_in_plan"]:
        sources += f"; {timing['estimated_in_plan']} of the plan's are estimated"
    rows = [("kernel times", sources)]
    if race["result"] is not None:
        error = race["prediction_error"]
        measured = (
            f"{microseconds(race['original'])} -> {microseconds(race['result'])}"
            f"  ({race['original'] / race['result']:.2f}x, noise {race['noise']:.1%})"
        )
        prediction = "at other sizes than were priced" if error is None else f"prediction error {error:+.0%}"
        rows.insert(0, ("measured time", f"{measured}; {prediction}"))
    return [*rows, ("kept", f"the {race['kept']}: {race['reason']}")]
