"""The head of a pattern: the operators and attributes that it accepts, apart from any operands."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from eqfuse.egraph.operators import OPERATORS
from eqfuse.egraph.terms import Op


@dataclass(frozen=True)
class Head:
    """What a pattern asks of an op: one of these operators, with these attributes."""

    names: frozenset[str]
    attrs: tuple[tuple[str, Any], ...] = ()  # each a value, or a test of one
    domain: str = ""
    loose: bool = False  # in any domain, with or without a normal form; and any operator, if there are no names

    def fits(self, op: Op) -> bool:
        if op.name not in self.names or op.domain != self.domain:
            if not self.loose or (self.names and op.name not in self.names):
                return False
        elif op.operator is None and not op.domain and op.name in OPERATORS and not self.loose:
            return False  # a known operator that has no normal form here
        return all(attribute_fits(op.attrs.get(key), wanted) for key, wanted in self.attrs)


def attribute_fits(found: Any, wanted: Any) -> bool:
    if callable(wanted):
        return found is not None and bool(wanted(found))
    if isinstance(wanted, float) and isinstance(found, float):
        return bool(np.float32(found) == np.float32(wanted))  # ONNX's attributes have single precision
    return bool(found == wanted)
