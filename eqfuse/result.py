"""What `optimize` gives back."""

import os
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import onnx
import onnx_ir as ir

from eqfuse.deployment.destinations import SwitchFile
from eqfuse.egraph.kernels import Plan
from eqfuse.files import save_model, to_proto


@dataclass(frozen=True)
class Result:
    """An optimized model, the plan that it runs, and the report that `--report` writes."""

    plan: Plan = field(repr=False)
    report: dict[str, Any] = field(repr=False)
    _optimized: ir.Model = field(repr=False)
    _original: ir.Model = field(repr=False)
    _switch_file: SwitchFile | None = field(default=None, repr=False)

    @cached_property
    def model(self) -> onnx.ModelProto:
        """The optimized model, with all its weights in memory. `save` does without that."""
        return to_proto(self._optimized)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model atomically, with external data if the original had it or it is over 2 GB.

        A model for ATC gets its fusion switch file beside it.
        """
        save_model(self._optimized, path, protect=[self._original])
        if self._switch_file is not None:
            self._switch_file.write_beside(path)

    def __repr__(self) -> str:
        report = self.report
        return f"Result(cost={report['cost']:g} {report['unit']}, {report['status']}, verified={report['verified']})"
