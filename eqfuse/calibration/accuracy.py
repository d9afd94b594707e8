"""How close predicted times are to measured ones."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, slots=True)
class Accuracy:
    """Errors are |predicted - measured| / measured."""

    kernels: int
    median: float
    ninetieth: float  # percentile

    @staticmethod
    def of(predicted: Sequence[float], measured: Sequence[float]) -> "Accuracy":
        errors = np.abs(np.divide(predicted, measured) - 1)
        return Accuracy(len(errors), float(np.median(errors)), float(np.percentile(errors, 90)))

    def __str__(self) -> str:
        return f"median error {self.median:.1%}, 90th percentile {self.ninetieth:.1%}"
