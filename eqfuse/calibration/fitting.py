"""Least squares on the logarithm of predicted over measured time, reweighted so that outliers count for little."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import numpy as np
from numpy.typing import NDArray

from eqfuse.backends.ascend.chip import Chip, Range, Tuning
from eqfuse.backends.ascend.target import Ascend
from eqfuse.backends.members import Member
from eqfuse.calibration.profile import Task
from eqfuse.egraph.kernels import Kernel, Price

_Vector = NDArray[np.float64]

RANGES: dict[str, Range] = {field.name: field.metadata["range"] for field in fields(Tuning)}
# Each round weighs the rows by their errors in the round before: a row that is this many median errors off counts half.
_TOLERANCES = (4, 2, 1, 1, 0.5, 0.5)
_INERTIA = 0.1  # changing a parameter e-fold weighs as much as this error in one row
_STEP = 0.02  # of a finite difference: wide enough to see across the steps that tiling makes
_STEPS = 4  # in each round
_DIGITS = 3


@dataclass(frozen=True, slots=True)
class Sample:
    """A distinct kernel, with the median of its measurements."""

    task: Task
    kernel: Kernel
    members: Sequence[Member]
    measured: float

    @property
    def lot(self) -> int:
        """A number that decides which samples are left out of a fit. Those with the same input shapes go together."""
        return zlib.crc32(str(self.task.inputs[0]).encode())


def predictions(chip: Chip, samples: Sequence[Sample]) -> list[float]:
    """The times of kernels that `chip` can run; no tuning changes which those are."""
    target = Ascend(chip, "keep")
    prices = (target.price_members(sample.kernel, sample.members) for sample in samples)
    return [price.cost if isinstance(price, Price) else math.nan for price in prices]


def fit(chip: Chip, samples: Sequence[Sample], start: Tuning | None = None) -> Tuning:
    """The tuning that best explains `samples`. A parameter on which they say little stays near the chip's own.

    `start` is the result of a fit to similar samples, which saves the first rounds.
    """
    from scipy.optimize import least_squares

    measured = np.log([sample.measured for sample in samples])

    def errors(tuning: Tuning) -> _Vector:
        return np.asarray(np.log(predictions(replace(chip, tuning=tuning), samples)) - measured)

    def matters(name: str) -> bool:
        low, guess, high = RANGES[name]
        other = guess if getattr(chip.tuning, name) != guess else (low + high) / 2
        return not np.array_equal(errors(replace(chip.tuning, **{name: other})), unchanged)

    unchanged = errors(chip.tuning)
    names = [name for name in RANGES if matters(name)]
    # Parameters are fitted by their logarithms, after a shift that lets them reach 0.
    shift = np.array([0 if RANGES[name].low else RANGES[name].guess / 4 for name in names])
    low, high = (np.log([RANGES[name][end] for name in names] + shift) for end in (0, -1))

    def encode(tuning: Tuning) -> _Vector:
        return np.asarray(np.clip(np.log([getattr(tuning, name) for name in names] + shift), low + _STEP, high - _STEP))

    def decode(point: _Vector) -> dict[str, float]:
        return dict(zip(names, np.maximum(np.exp(point) - shift, 0).tolist(), strict=True))

    prior = encode(chip.tuning)
    known: dict[bytes, _Vector] = {}

    def errors_at(point: _Vector) -> _Vector:
        if point.tobytes() not in known:
            known[point.tobytes()] = errors(replace(chip.tuning, **decode(point)))
        return known[point.tobytes()]

    def residuals(point: _Vector, weights: _Vector) -> _Vector:
        return np.concatenate([weights * errors_at(point), _INERTIA * (point - prior)])

    def slopes(point: _Vector, weights: _Vector) -> _Vector:
        steps = np.eye(len(names)) * _STEP
        return np.stack([residuals(point + step, weights) - residuals(point, weights) for step in steps], 1) / _STEP

    point = encode(start or chip.tuning)
    for tolerance in _TOLERANCES[-3:] if start else _TOLERANCES:
        typical = max(tolerance * float(np.median(np.abs(errors_at(point)))), 1e-3)
        weights = (1 + (errors_at(point) / typical) ** 2) ** -0.5
        weights /= np.sqrt(np.mean(weights**2))
        point = least_squares(residuals, point, slopes, (low, high), ftol=1e-2, max_nfev=_STEPS, args=(weights,)).x
    return replace(chip.tuning, **{name: float(f"{value:.{_DIGITS}g}") for name, value in decode(point).items()})
