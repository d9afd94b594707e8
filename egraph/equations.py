"""Einsum's equations."""

import string
from collections.abc import Sequence


def explicit(equation: str, ranks: Sequence[int]) -> str:
    """`equation` with its result stated, and with neither spaces nor an ellipsis. Raises ValueError if malformed."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    hidden = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    spare = "".join(letter for letter in string.ascii_lowercase if letter not in equation)[: max(hidden)]
    if not arrow:
        result = "..." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    terms = [term.replace("...", spare[len(spare) - count :]) for term, count in zip(terms, hidden, strict=True)]
    if [len(term) for term in terms] != list(ranks):
        raise ValueError("the equation does not fit its operands")
    return f"{','.join(terms)}->{result.replace('...', spare)}"


def parse(equation: str) -> tuple[list[str], str]:
    """The operands' letters and the result's, of an explicit equation."""
    left, _, result = equation.partition("->")
    return left.split(","), result
