"""The errors that eqfuse raises on purpose. Each message is one sentence: the file, the cause and the remedy."""

from collections.abc import Iterable
from difflib import get_close_matches


class EqfuseError(Exception):
    """The base of every error that eqfuse raises on purpose."""


class InputError(EqfuseError, ValueError):
    """A model, file or option that cannot be used. The command line exits with status 2."""


class VerificationError(EqfuseError):
    """The optimized model computes something else than the original. The command line exits with status 1."""


class EqfuseWarning(UserWarning):
    """Something was accepted, but may not do what it seems to. The report lists these under `warnings`."""


def unknown_name(what: str, name: str, known: Iterable[str], remedy: str) -> InputError:
    """The error for a misspelt name, with the nearest known one."""
    spellings = {spelling.lower(): spelling for spelling in known}
    nearest = get_close_matches(name.lower(), spellings, n=1, cutoff=0.5)
    guess = f" (did you mean {spellings[nearest[0]]!r}?)" if nearest else ""
    return InputError(f"There is no {what} named {name!r}{guess}; {remedy}.")
