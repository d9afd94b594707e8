"""Fitting a chip's parameters to kernel times that msprof measured, and predicting those times."""

from eqfuse.calibration.accuracy import Accuracy
from eqfuse.calibration.workflow import Calibration, calibrate

__all__ = ["Accuracy", "Calibration", "calibrate"]
