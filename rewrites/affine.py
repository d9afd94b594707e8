"""Steps that multiply a tensor by constants and add constants to it, however the model spells them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from eqfuse.egraph.constants import Array
from eqfuse.egraph.ops import Add, BatchNormalization, Div, Mul, Neg, Sub
from eqfuse.egraph.patterns import Call, Pattern, Var, constant
from eqfuse.egraph.terms import Node, Value
from eqfuse.rewrites.weights import FLOATS, known

step = Var("step")


def scaling(inner: Pattern) -> Pattern:
    return Mul(inner, constant()).named(step) | Div(inner, constant()).named(step) | Neg(inner).named(step)


def shifting(inner: Pattern) -> Pattern:
    return Add(inner, constant()).named(step) | Sub(inner, constant()).named(step) | Sub(constant(), inner).named(step)


def batch_norm(inner: Pattern) -> Call:
    return BatchNormalization(inner, constant(), constant(), constant(), constant())


@dataclass(frozen=True)
class Affine:
    """`x * scale + shift`. Both are finite, in double precision, and of `x`'s rank."""

    x: Value
    scale: Array
    shift: Array

    @staticmethod
    def of(node: Node) -> Affine | None:
        """What `node` does to its one operand that is not constant, if it is such a step."""
        varying = [value for value in node.inputs if value.const is None]
        if len(varying) != 1 or varying[0].type != node.output.type or node.output.dtype not in FLOATS:
            return None
        [x] = varying
        operands = [value for value in node.inputs if value is not x]
        if node.op.operator is None or node.name not in _STEPS or not all(map(is_vector, operands)):
            return None
        with np.errstate(all="ignore"):
            found = _coefficients(node, x, [known(value).array().astype(np.float64) for value in operands])
        return None if found is None else Affine.checked(x, *found)

    @staticmethod
    def checked(x: Value, scale: Array | float, shift: Array | float) -> Affine | None:
        if not (np.isfinite(scale).all() and np.isfinite(shift).all()):
            return None
        return Affine(x, np.array(scale, np.float64, ndmin=x.rank), np.array(shift, np.float64, ndmin=x.rank))

    def then(self, later: Affine) -> Affine:
        return Affine(self.x, self.scale * later.scale, self.shift * later.scale + later.shift)

    def along(self, axis: int) -> tuple[Array, Array] | None:
        """The scale and the shift with one element for each index of `axis`, if they vary along no other."""
        size = self.x.shape[axis]
        if not isinstance(size, int) or any(part.size != part.shape[axis] for part in (self.scale, self.shift)):
            return None
        return np.broadcast_to(self.scale.ravel(), size), np.broadcast_to(self.shift.ravel(), size)


_STEPS = ("Mul", "Div", "Neg", "Add", "Sub", "BatchNormalization")


def is_vector(value: Value) -> bool:
    """Whether a constant has elements, along at most one axis."""
    const = known(value)
    return const.size == max(const.shape, default=1) > 0


def _coefficients(node: Node, x: Value, operands: list[Array]) -> tuple[Array | float, Array | float] | None:
    first = node.inputs[0] is x
    match node.name, operands:
        case "Neg", []:
            return -1, 0
        case "Mul", [factor]:
            return factor, 0
        case "Div", [divisor] if first:
            return 1 / divisor, 0
        case "Add", [addend]:
            return 1, addend
        case "Sub", [other]:
            return (1, -other) if first else (-1, other)
        case "BatchNormalization", _ if first and x.rank > 1:
            gain, bias, mean, variance = (part.reshape(-1, *[1] * (x.rank - 2)) for part in operands)
            scale = gain / np.sqrt(variance + node["epsilon"])
            return scale, bias - mean * scale
    return None
