"""The page of `optimize`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from eqfuse.backends.emit import Emitted
from eqfuse.pages.graphs import graph_data
from eqfuse.pages.rendering import cost_label, render
from eqfuse.pages.roofline import peaks
from eqfuse.reporting.summary import summary_rows
from eqfuse.run import Run
from eqfuse.settings import ModelSource

SCRIPTS = ["elements.js", "layout.js", "drawing.js", "viewer.js", "details.js", "table.js", "roofline.js", "plan.js"]


class Figure(NamedTuple):
    label: str
    before: float
    after: float
    unit: str = ""
    baseline: str = ""  # what `before` is


def plan_page(model: ModelSource, run: Run, emitted: Emitted, report: Mapping[str, Any]) -> str:
    data = {
        "unit": report["unit"],
        "costLabel": cost_label(report["unit"]),
        "peaks": peaks(run.settings.target, run.main.plan),
        "graphs": [graph_data(outcome, emitted) for outcome in run.outcomes],
    }
    # Only the file's name: the page is made to be passed on.
    title = Path(model).name if isinstance(model, str | os.PathLike) else model.graph.name or "model"
    facts, figures = summary_rows(report), _figures(report)
    return render("plan.html", SCRIPTS, title=title, report=report, figures=figures, facts=facts, data=data)


def _figures(report: Mapping[str, Any]) -> list[Figure]:
    before, after, unit = report["before"], report["after"], report["unit"]
    cost = Figure(cost_label(unit), report["unfused_cost"], report["cost"], unit, "unfused" * (unit == "us"))
    if "atc" in report:  # the original would be fused too, so its unfused time would flatter us
        cost = Figure("predicted time under emulated ATC", report["atc"]["original"], report["atc"]["output"], unit)
    race = report.get("onnxruntime", {}).get("race", {})
    measured = [Figure("measured time", race["original"], race["result"], unit)] if race.get("result") else []
    return [
        *measured,
        cost,
        Figure("kernels launched", before["kernels"], after["kernels"]),
        Figure("operators", before["operators"], after["operators"]),
        Figure("memory traffic", before["traffic"], after["traffic"], "bytes"),
    ]
