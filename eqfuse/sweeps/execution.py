"""Running trials here, in processes of our own, or on the caller's executor. No failure loses another's result."""

import logging
import multiprocessing
import os
import signal
import threading
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

from eqfuse.egraph.errors import EqfuseError, EqfuseWarning
from eqfuse.sweeps.trials import Findings, Trial, attempt, failure


def run_trials(trials: Sequence[Trial], jobs: int, executor: Executor | None) -> list[Findings]:
    """The findings, in the order of the trials."""
    results: Sequence[dict[str, Any] | BaseException]
    if executor is not None:
        results = _results(_submit_all(executor, trials))
    elif jobs == 1:
        results = [attempt(trial) for trial in trials]
    else:
        results = _in_processes(trials, jobs)
    findings = [
        Findings(trial, **(failure(trial, result) if isinstance(result, BaseException) else result))
        for trial, result in zip(trials, results, strict=True)
    ]
    for note in _notes(findings):
        warnings.warn(note, EqfuseWarning, stacklevel=3)
    return findings


def _notes(findings: Sequence[Findings]) -> Iterator[str]:
    """Each warning once. One that concerns only some of the runs names them."""
    concerned: dict[str, list[Trial]] = {}
    for found in findings:
        for note in found.warnings:
            concerned.setdefault(note, []).append(found.trial)
    for note, trials in concerned.items():
        names: list[str] = []
        for name_of in map(attrgetter, ("model", "target", "strategy")):
            some = dict.fromkeys(map(name_of, trials))
            names += some if len(some) < len({name_of(found.trial) for found in findings}) else ()
        yield f"{', '.join(names)}: {note}" if names else note


def _results(futures: Sequence[Future[dict[str, Any]]]) -> list[dict[str, Any] | BaseException]:
    results: list[dict[str, Any] | BaseException] = []
    try:
        for future in futures:
            logging.getLogger("eqfuse.progress").info("%d of %d runs done", len(results), len(futures))
            try:
                results.append(future.result())
            except Exception as error:  # the worker died, or the trial could not be sent to it
                results.append(error)
    finally:
        for future in futures:
            future.cancel()
    return results


def _submit_all(executor: Executor, trials: Sequence[Trial]) -> list[Future[dict[str, Any]]]:
    return [_submit(executor, trial) for trial in trials]


def _submit(executor: Executor, trial: Trial) -> Future[dict[str, Any]]:
    try:
        return executor.submit(attempt, trial)
    except Exception as error:
        refused: Future[dict[str, Any]] = Future()
        refused.set_exception(error)
        return refused


def _in_processes(trials: Sequence[Trial], jobs: int) -> list[dict[str, Any] | BaseException]:
    """A process that dies takes its whole pool along, so what that cut short is run again, each trial alone."""
    others = set(multiprocessing.active_children())
    context = multiprocessing.get_context("spawn")  # a fork would inherit the locks of egglog's threads
    with ProcessPoolExecutor(min(jobs, len(trials)), context, _start_worker) as pool:
        try:
            with _interrupts_held():
                futures = _submit_all(pool, trials)
            results = _results(futures)
        except KeyboardInterrupt:
            for worker in set(multiprocessing.active_children()) - others:
                worker.kill()
            raise
    died = EqfuseError("The process of this run ended abruptly; if memory ran out, use fewer --jobs.")
    for i, trial in enumerate(trials):
        if isinstance(results[i], BrokenExecutor):
            results[i] = died if len(trials) == 1 else _in_processes([trial], 1)[0]
    return results


@contextmanager
def _interrupts_held() -> Iterator[None]:
    """Workers that start meanwhile inherit this, so Ctrl-C during their imports prints no traceback."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _end_with_parent() -> None:
    """The workers of a command that was killed would otherwise wait for work for ever."""
    if (parent := multiprocessing.parent_process()) is not None:
        parent.join()
        os._exit(1)


def _start_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # end without a traceback
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    threading.Thread(target=_end_with_parent, daemon=True).start()
    warnings.simplefilter("ignore", EqfuseWarning)  # the parent has loaded the same files, and has warned
