"""The outcome of comparing two models."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Verdict:
    """Whether a candidate computes what the original does. It is true only when verified."""

    status: Literal["verified", "mismatch", "unverified"]
    reason: str = ""
    """One sentence; empty when verified."""
    tensor: str | None = None
    """The first tensor that differs; None unless both models ran and their results differ."""
    max_error: float = 0.0
    """The largest absolute difference in any output; infinite where the difference is not a number."""
    sizes: tuple[dict[str, int], ...] = ()
    """The sizes of the dynamic dimensions that were tried."""

    @property
    def verified(self) -> bool:
        return self.status == "verified"

    def __bool__(self) -> bool:
        return self.verified
