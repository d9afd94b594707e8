"""`--emit atc`: how `optimize` starts a deployment, and what it adds to its result."""

import os
from dataclasses import replace
from pathlib import Path

from eqfuse.deployment.destinations import SwitchFile
from eqfuse.deployment.planning import Deployment, Job, plan_deployment
from eqfuse.egraph.kernels import Target
from eqfuse.extract.strategies.protocol import Strategy
from eqfuse.files import load_model
from eqfuse.result import Result
from eqfuse.settings import FilePath, ModelSource, SearchOptions


def deploy(
    model: ModelSource, target: FilePath | Target, strategy: str | Strategy, options: SearchOptions
) -> Deployment:
    source = os.fspath(model) if isinstance(model, str | os.PathLike) else "The model"
    return plan_deployment(Job(load_model(model), source, target, strategy, options))


def with_switches(result: Result, deployment: Deployment, output: FilePath | None, *inputs: object) -> Result:
    """`result` with the report's `atc` section, and a switch file that will overwrite none of the `inputs`."""
    paths = tuple(Path(path).expanduser() for path in inputs if isinstance(path, str | os.PathLike))
    switches = SwitchFile(deployment.deployed.switches.text(), paths)
    beside = None if output is None else switches.path_beside(output)
    section = {**deployment.section, "switch_file": beside and str(beside)}
    return replace(result, report={**result.report, "atc": section}, _switch_file=switches)
