"""Every operator of the table, by name: `from eqfuse.egraph.ops import Add, Transpose`.

Called on patterns an operator gives a pattern, and called on values it builds a value, so both sides of a rule read
alike. A number among values becomes a scalar of the type of the last value.
"""

from dataclasses import dataclass
from typing import Any, overload

from eqfuse.egraph.building import build, constant
from eqfuse.egraph.operators import OPERATORS
from eqfuse.egraph.patterns import Call, Pattern, call
from eqfuse.egraph.terms import Value


@dataclass(frozen=True)
class Constructor:
    name: str

    @overload
    def __call__(self, *operands: Value | float | None, **attrs: Any) -> Value: ...

    @overload
    def __call__(self, *operands: Pattern | float, **attrs: Any) -> Call: ...

    def __call__(self, *operands: Any, **attrs: Any) -> Value | Call:
        values = [operand for operand in operands if isinstance(operand, Value)]
        if not values:
            return call(frozenset([self.name]), operands, attrs)
        inputs = (constant(o, values[-1].dtype) if isinstance(o, int | float) else o for o in operands)
        return build(self.name, *inputs, **attrs).output


def __getattr__(name: str) -> Constructor:
    if name not in OPERATORS:
        raise AttributeError(f"the operator table has no {name}")
    return Constructor(name)
