"""Verification: run two models in onnxruntime on the same inputs, and say whether they agree."""

from eqfuse.verification.comparison import compare
from eqfuse.verification.verdict import Verdict

__all__ = ["Verdict", "compare"]
