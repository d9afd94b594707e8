"""An equality-saturation optimizer for ONNX.

The names in `__all__` are the public interface. The modules and subpackages are internal, and may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from eqfuse.version import VERSION as __version__

if TYPE_CHECKING:
    from eqfuse.calibration import calibrate
    from eqfuse.catalog import rules, targets
    from eqfuse.egraph.errors import EqfuseError, EqfuseWarning, InputError, VerificationError
    from eqfuse.pipeline import optimize, verify
    from eqfuse.result import Result
    from eqfuse.verification import Verdict

__all__ = [
    "EqfuseError",
    "EqfuseWarning",
    "InputError",
    "Result",
    "Verdict",
    "VerificationError",
    "__version__",
    "calibrate",
    "optimize",
    "rules",
    "targets",
    "verify",
]

_HOMES = {
    "calibration": ["calibrate"],
    "catalog": ["rules", "targets"],
    "egraph.errors": ["EqfuseError", "EqfuseWarning", "InputError", "VerificationError"],
    "pipeline": ["optimize", "verify"],
    "result": ["Result"],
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
