"""Whole models timed against each other: interleaved, on one thread, with all of onnxruntime's optimizations on."""

import math
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from eqfuse.verification.runtime import RunError, Tensors, gist


class EntrantError(RunError):
    """The model of this index could not be loaded or run."""

    def __init__(self, index: int, reason: str) -> None:
        super().__init__(reason)
        self.index = index


@dataclass(frozen=True)
class Timing:
    microseconds: float
    noise: float  # half the 95% interval of its ratio to the first model
    rounds: int
    feed: int  # which of the feeds was used


def time_models(paths: Sequence[Path], feeds: Sequence[Tensors], seconds: float) -> list[Timing]:
    """Race for about `seconds` on the first feed that the first model takes. Raises EntrantError."""
    with tempfile.TemporaryDirectory(prefix="eqfuse-race-") as folder:
        progress = Path(folder, "progress")
        progress.write_text("0")
        done = subprocess.run(
            [sys.executable, "-P", Path(__file__).with_name("track.py")],
            input=pickle.dumps(([str(path) for path in paths], feeds, seconds, progress)),
            capture_output=True,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        )
        reply = pickle.loads(done.stdout) if done.stdout else f"it crashed with exit status {done.returncode}"
        if isinstance(reply, str):
            raise EntrantError(int(progress.read_text()), gist(reply))
    feed, times = reply
    return timings(times, feed)


def timings(times: Sequence[Sequence[float]], feed: int = 0) -> list[Timing]:
    """From each model's seconds in each round. Ratios within a round cancel the drift of a shared machine."""
    first, found = statistics.median(times[0]), []
    for own in times:
        ratios = [mine / reference for mine, reference in zip(own, times[0], strict=True)]
        low, middle, high = statistics.quantiles(ratios, n=4)
        noise = 1.57 * (high - low) / math.sqrt(len(ratios))  # as for the notch of a box plot
        found.append(Timing(1e6 * first * middle, noise, len(ratios), feed))
    return found
