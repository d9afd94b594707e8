"""One run of a comparison. A trial and its findings are plain data, so that any executor can carry them."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from eqfuse.egraph.errors import EqfuseError, InputError
from eqfuse.egraph.kernels import Kernel, Price, Target
from eqfuse.extract.strategies.protocol import Gate, Strategy
from eqfuse.reporting.report import launches
from eqfuse.rewrites.fusion import Candidates
from eqfuse.run import Run, run_search
from eqfuse.search import Clock, best_partition
from eqfuse.settings import FilePath, ModelSource, SearchOptions, resolve


@dataclass(frozen=True)
class Trial:
    """`model`, `target` and `strategy` are the names that the report uses."""

    model: str
    target: str
    strategy: str
    unit: str
    source: ModelSource
    method: str | Strategy
    targets: Mapping[str, FilePath | Target]  # all of the comparison's, by name
    options: SearchOptions
    rewriting: str | None  # equal for the baselines that fuse the same graph; None for a search of the e-graph
    repartition: bool = False  # whether to find the best partition of that graph too


@dataclass(frozen=True)
class Findings:
    trial: Trial
    row: dict[str, Any]  # an entry of the report's `runs`
    kernels: list[dict[str, Any]] = field(default_factory=list)  # those that launch, each priced by every target
    partition: tuple[float, bool] | None = None  # the best partition's cost, and whether it is proven
    warnings: tuple[str, ...] = ()


def attempt(trial: Trial) -> dict[str, Any]:
    """The fields of its `Findings` but the trial, which may hold a whole model and need not travel back."""
    try:
        return _search(trial)
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # a panic in egglog is no `Exception`
        return failure(trial, error)


def failure(trial: Trial, error: BaseException) -> dict[str, Any]:
    message = str(error) if isinstance(error, EqfuseError) else f"Internal error ({type(error).__name__}: {error})."
    status = "refused" if isinstance(error, InputError) else "failed"
    return {"row": {**_blank(trial), "status": status, "error": " ".join(message.split())}}


def _blank(trial: Trial) -> dict[str, Any]:
    return {
        "model": trial.model,
        "target": trial.target,
        "strategy": trial.strategy,
        "cost": None,
        "unfused_cost": None,
        "lower_bound": None,
        "unit": trial.unit,
        "status": None,
        "kernels": None,
        "launches": None,
        "seconds": None,
        "limits_hit": [],
        "dims": {},
        "error": None,
        "priced_by": dict.fromkeys(trial.targets),
    }


def _search(trial: Trial) -> dict[str, Any]:
    run = run_search(trial.source, resolve(trial.targets[trial.target], trial.method, **trial.options), quiet=True)
    main, steps = run.main, run.main.plan.steps
    prices = {name: _prices(run, trial, name) for name in trial.targets}
    row = {
        **_blank(trial),
        "cost": main.plan.cost,
        "unfused_cost": main.unfused.cost,
        "lower_bound": main.lower_bound,
        "status": "optimal" if all(outcome.proven for outcome in run.outcomes) else "feasible",
        "kernels": len(steps),
        "launches": sum(map(launches, steps)),
        "seconds": round(sum(run.clock.seconds.values()), 4),
        "limits_hit": list(dict.fromkeys(limit for outcome in run.outcomes for limit in outcome.limits_hit)),
        "dims": dict(run.sizes),
        "priced_by": {name: _total(costs) for name, costs in prices.items()},
    }
    kernels = [
        {**_identity(step.kernel), "priced_by": {name: costs[i] for name, costs in prices.items()}}
        for i, step in enumerate(steps)
        if launches(step)
    ]
    partition = None
    if trial.repartition:
        limit = run.settings.time_limit
        clock = Clock(deadline=time.monotonic() + limit if math.isfinite(limit) else None)
        solution = best_partition(main, run.settings, clock)
        partition = solution.cost, solution.optimal
    return {"row": row, "kernels": kernels, "partition": partition, "warnings": run.warnings}


def _prices(run: Run, trial: Trial, name: str) -> list[float | None]:
    """What each kernel of the plan costs on one target, or None where that cannot run it."""
    if name == trial.target:
        return [step.price.cost for step in run.main.plan.steps]
    other = resolve(trial.targets[name], "none" if run.settings.strategy == "none" else "optimal", **trial.options)
    gate = Gate(other.target, Candidates(run.main.own_graph(), other.target, other.rules).legal)
    prices = (gate.price(replace(kernel, in_place=False)) for kernel in run.main.plan.kernels)
    return [price.cost if isinstance(price, Price) else None for price in prices]


def _total(costs: list[float | None]) -> float | None:
    return None if None in costs else sum(filter(None, costs))


def _identity(kernel: Kernel) -> dict[str, list[str]]:
    return {"ops": kernel.ops, "sources": list(dict.fromkeys(name for node in kernel.nodes for name in node.sources))}
