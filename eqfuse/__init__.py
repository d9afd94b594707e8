"""An equality-saturation optimizer for ONNX.

The names in `__all__`, `eqfuse.language`, `eqfuse.ops` and `eqfuse.onnx_tool` are the public interface.
`docs/api.md` lists their public attributes. All others, and the other modules, are internal and may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from eqfuse.version import VERSION as __version__

if TYPE_CHECKING:
    from eqfuse.calibration import calibrate
    from eqfuse.catalog import rules, targets
    from eqfuse.deployment.workflow import atc
    from eqfuse.egraph.errors import EqfuseError, EqfuseWarning, InputError, VerificationError
    from eqfuse.egraph.kernels import Kernel, Price, Target
    from eqfuse.egraph.operators import Kind
    from eqfuse.egraph.terms import Node, Refusal, Value
    from eqfuse.egraph_files import extract_egraph
    from eqfuse.explaining import Explanation, explain
    from eqfuse.extract.operator_graph import OperatorGraph
    from eqfuse.extract.strategies.protocol import Strategy
    from eqfuse.pipeline import optimize, verify
    from eqfuse.result import Result
    from eqfuse.splitting import Split, split
    from eqfuse.sweeps import Comparison, compare
    from eqfuse.verification import Verdict

__all__ = [
    "Comparison",
    "EqfuseError",
    "EqfuseWarning",
    "Explanation",
    "InputError",
    "Kernel",
    "Kind",
    "Node",
    "OperatorGraph",
    "Price",
    "Refusal",
    "Result",
    "Split",
    "Strategy",
    "Target",
    "Value",
    "Verdict",
    "VerificationError",
    "__version__",
    "atc",
    "calibrate",
    "compare",
    "explain",
    "extract_egraph",
    "optimize",
    "rules",
    "split",
    "targets",
    "verify",
]

_HOMES = {
    "calibration": ["calibrate"],
    "catalog": ["rules", "targets"],
    "deployment.workflow": ["atc"],
    "egraph.errors": ["EqfuseError", "EqfuseWarning", "InputError", "VerificationError"],
    "egraph.kernels": ["Kernel", "Price", "Target"],
    "egraph.operators": ["Kind"],
    "egraph.terms": ["Node", "Refusal", "Value"],
    "egraph_files": ["extract_egraph"],
    "extract.operator_graph": ["OperatorGraph"],
    "extract.strategies.protocol": ["Strategy"],
    "explaining": ["Explanation", "explain"],
    "pipeline": ["optimize", "verify"],
    "result": ["Result"],
    "splitting": ["Split", "split"],
    "sweeps": ["Comparison", "compare"],
    "verification": ["Verdict"],
}


def __getattr__(name: str) -> Any:
    # On first use, so that `eqfuse --help` need not wait for onnx.
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
