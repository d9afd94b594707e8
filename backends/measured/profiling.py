"""Timing a probe with onnxruntime's profiler, which also tells what its optimizer made of it."""

import json
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from eqfuse.backends.measured.probe import Probe

_WARM_UP, _FEWEST_RUNS, _MOST_RUNS = 2, 5, 31
_SECONDS = 0.02  # of runs, once there are enough
_FATAL_ONLY = 4
_ADAPTERS = frozenset(["ReorderInput", "ReorderOutput", "Transpose", "Reshape", "Cast"])
"""What onnxruntime puts around a kernel to change its layout or precision. In a model, neighbours' cancel."""

# Other processes do not stretch a thread's CPU time, but Windows counts it in steps of 16 ms.
_clock = time.perf_counter if sys.platform == "win32" else time.thread_time


@dataclass(frozen=True)
class Measurement:
    runs_as: tuple[str, ...]  # the operators of the optimized graph, without adapters
    microseconds: float  # the median, with the profiler's overhead for each of them


def measure(probe: Probe) -> Measurement | None:
    """One thread with all optimizations on. None if onnxruntime cannot run the probe."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads, options.log_severity_level, options.enable_profiling = 1, _FATAL_ONLY, True
    quiet = onnxruntime.RunOptions()
    quiet.log_severity_level = _FATAL_ONLY
    model, feed = probe.model(), probe.feed()
    with tempfile.TemporaryDirectory(prefix="eqfuse-probe-") as folder:
        options.profile_file_prefix = str(Path(folder, "profile"))
        seconds: list[float] = []
        try:
            session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"], enable_fallback=False)
            while not _enough(seconds[_WARM_UP:]):
                start = _clock()
                session.run_with_ort_values(None, _wrapped(feed), quiet)
                seconds.append(_clock() - start)
        except Exception:  # onnxruntime's errors share no narrower base
            return None
        events = json.loads(Path(session.end_profiling()).read_text())
    return summarise(events, seconds, probe.kernel.ops)


def _wrapped(feed: dict[str, Any]) -> dict[str, Any]:
    import onnxruntime

    return {name: onnxruntime.OrtValue.ortvalue_from_numpy(array) for name, array in feed.items()}


def _enough(seconds: Sequence[float]) -> bool:
    return len(seconds) >= (_FEWEST_RUNS if sum(seconds) >= _SECONDS else _MOST_RUNS)


def summarise(events: Sequence[Any], seconds: Sequence[float], ops: Sequence[str]) -> Measurement:
    """What a profile says of a kernel with `ops`, given the CPU time of each run."""
    adapters = _ADAPTERS.difference(ops)
    ran = [event for event in events if event["cat"] == "Node" and event["name"].endswith("_kernel_time")]
    own = [event for event in ran if event["args"]["op_name"] not in adapters]
    count = len(own) // len(seconds)
    runs = [own[i * count : (i + 1) * count] for i in range(len(seconds))]
    # The profiler reads the wall clock, so the CPU time caps a run that another process interrupted.
    times = [min(sum(event["dur"] for event in run), 1e6 * cpu) for run, cpu in zip(runs, seconds, strict=True)]
    return Measurement(tuple(event["args"]["op_name"] for event in runs[0]), float(statistics.median(times[_WARM_UP:])))
