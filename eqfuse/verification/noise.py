"""Telling a fault from rounding, by setting each deviation against those of the jittered original."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from eqfuse.verification.deviation import Deviation, deviation
from eqfuse.verification.jitter import jittered, nudged
from eqfuse.verification.runtime import LoadError, RunError, Runtime, Tensors

SAMPLES = 12
"""The jittered runs that must all fall short of a deviation before it counts as a fault.

A correct rewrite can tip a value over a step, such as that of a quantiser. Each run has an almost even chance of
tipping the same value, and a deviation that is only rounding is usually explained by the first.
"""


@dataclass(frozen=True)
class Finding:
    """A deviation that rounding does not explain, or one that is so large that its explanation proves nothing."""

    tensor: str
    deviation: Deviation
    noise: Deviation
    is_fault: bool


class NoiseGauge:
    """Measures how far rounding moves the outputs of a model."""

    def __init__(self, runtime: Runtime, model: ir.Model) -> None:
        self._runtime, self._model = runtime, model
        self._jittered: ir.Model | None = None
        self._rng = np.random.default_rng(0)

    def first_finding(self, feed: Tensors, expected: Tensors, deviations: dict[str, Deviation]) -> Finding | None:
        """The first fault among the deviations, else the first output that is too unstable to judge."""
        unstable = None
        sample: Tensors | None = None
        for name, found in deviations.items():
            noise, runs = Deviation(), 0
            while not found.within(noise) and runs < SAMPLES:
                if runs or sample is None:  # The latest run serves the next tensor too.
                    sample = self._sample(feed)
                if name in sample:
                    noise = noise.widened(deviation(expected[name], sample[name]))
                runs += 1
            if not found.within(noise):
                return Finding(name, found, noise, is_fault=True)
            if found.layout or found.misplaced or _is_gross(found):
                unstable = unstable or Finding(name, found, noise, is_fault=False)
        return unstable

    def _sample(self, feed: Tensors) -> Tensors:
        if self._jittered is None:
            try:
                self._jittered = jittered(self._model)
            except (ValueError, RuntimeError):
                self._jittered = self._model
        try:
            return self._runtime.run(self._jittered, nudged(feed, self._rng))
        except RunError as error:
            if isinstance(error, LoadError):
                self._jittered = self._model  # Nudged inputs alone give a stricter tolerance, which is the safe side.
            return {}


def _is_gross(found: Deviation) -> bool:
    """Whether floats have next to nothing in common, other than by being the residue of a cancellation."""
    return found.tolerance > 0 and found.spread > 0.5 and found.absolute > found.tolerance**0.5
