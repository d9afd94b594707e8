"""HiGHS under a hard deadline.

HiGHS can overrun its own time limit and does not see Ctrl-C, so only small models run in this process, and only for a
moment. The others run in a child process that can be ended. Both give the same answer.
"""

import contextlib
import math
import os
import pickle
import site
import subprocess
import sys
import threading
import time
from pathlib import Path

from eqfuse.extract.solving import highs
from eqfuse.extract.solving.highs import Model, Outcome

_SMALL_LINEAR = 6_000_000  # Entries of the matrix, and twenty for each row and column.
_SMALL_INTEGRAL = 300_000
_MOMENT = 2.0  # Seconds.
_GRACE = 0.5  # Seconds past the deadline in which HiGHS may still hand over what it has.


class Solver:
    """A context manager that ends its child process, if it came to need one."""

    def __init__(self, deadline: float | None) -> None:
        self._deadline = math.inf if deadline is None else deadline
        self._child: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> "Solver":
        return self

    def __exit__(self, *_: object) -> None:
        self._end_child()

    def solve(self, model: Model) -> Outcome:
        if self._remaining() <= 0:
            return _nothing(late=True)
        size = len(model["entries"]) + 20 * (len(model["costs"]) + len(model["row_lower"]))
        small = size <= (_SMALL_LINEAR if model["start"] is None else _SMALL_INTEGRAL)
        if small and self._child is None:
            outcome = highs.run(model, min(self._remaining(), _MOMENT))
            # HiGHS also stops at once if the caller has used it on several threads. A new process has not.
            refused = outcome["status"] == "stopped" and outcome["values"] is None
            if self._remaining() <= 0 or not (refused or outcome["status"] == "time"):
                return outcome
        return self._solve_in_child(model)

    def _remaining(self) -> float:
        return max(self._deadline - time.monotonic(), 0.0)

    def _solve_in_child(self, model: Model) -> Outcome:
        if self._child is None:
            # Not multiprocessing: it would run the caller's script again, and refuses to start from a pool's worker.
            self._child = subprocess.Popen(
                [sys.executable, "-P", highs.__file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env={**os.environ, "PYTHONPATH": _search_path(), "OPENBLAS_NUM_THREADS": "1"},
            )
        requests, answers = self._child.stdin, self._child.stdout
        outcomes: list[Outcome] = []

        def exchange() -> None:
            assert requests is not None and answers is not None
            with contextlib.suppress(OSError, EOFError, ValueError, pickle.UnpicklingError):
                pickle.dump((model, self._remaining()), requests)
                requests.flush()
                outcomes.append(pickle.load(answers))

        courier = threading.Thread(target=exchange, daemon=True)
        courier.start()
        while courier.is_alive() and time.monotonic() < self._deadline + _GRACE:
            courier.join(0.1)
        if outcomes:
            return outcomes[0]
        self._end_child()
        return _nothing(late=self._remaining() <= 0)

    def _end_child(self) -> None:
        if self._child is not None:
            with contextlib.suppress(OSError), self._child:
                self._child.kill()
            self._child = None


def _search_path() -> str:
    """Where this process found the solver. The folder of the caller's script could shadow the standard library."""
    files = (sys.modules[name].__file__ for name in ("highspy", "numpy"))
    folders = [str(Path(file).parents[1]) for file in files if file]
    return os.pathsep.join(folder for folder in folders if folder not in site.getsitepackages())


def _nothing(late: bool) -> Outcome:
    return Outcome(status="time" if late else "stopped", values=None, duals=None, basis=None, bound=-math.inf)
