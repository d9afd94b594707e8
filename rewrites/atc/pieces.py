"""The pieces that ATC's patterns are made of.

A quantised layer has two spellings, and `dequantised` matches both:

    AMCT    AscendDequant(Conv(integers, integers))
    QDQ     Conv(DequantizeLinear(integers), DequantizeLinear(integers))
"""

from collections.abc import Callable
from typing import TypeAlias

from eqfuse.egraph.operators import OPERATORS, Kind
from eqfuse.egraph.ops import Add, Conv, DequantizeLinear, Mul, Sigmoid, Swish
from eqfuse.egraph.patterns import ANY, Call, Pattern, any_of, maybe, optional, rest, variables
from eqfuse.egraph.terms import Node, Value

Wrap: TypeAlias = Callable[[Pattern], Pattern]
Layer: TypeAlias = Callable[..., Call]

layer, gated = variables("layer gated")

QUANTISERS = frozenset({"QuantizeLinear", "AscendQuant"})
# Swish is our name for a Sigmoid and a Mul, which is not a chain: both read the same value.
ELEMENTWISE = frozenset(name for name, operator in OPERATORS.items() if operator.kind is Kind.ELEMENTWISE) - {
    *QUANTISERS,
    *("AscendDequant", "AscendRequant", "Swish", "RotaryEmbedding"),
}
_ORDERED = frozenset(name for name in ELEMENTWISE if not OPERATORS[name].commutative) & {
    *("Sub", "Div", "Pow", "Mod", "Where", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
}


def then(*names: str) -> Wrap:
    """One of these operators after a value, with whatever other operands it has."""
    first, second = any_of(*names), any_of(*_ORDERED.intersection(names))
    if _ORDERED.isdisjoint(names):
        return lambda inner: first(inner, rest())
    return lambda inner: first(inner, rest()) | second(ANY, inner, rest())


elementwise = then(*ELEMENTWISE)
vector = then(*ELEMENTWISE, "Swish")
quant = then(*QUANTISERS)
antiquant = then("DequantizeLinear", "AscendAntiQuant")
requant = then("AscendRequant")
relu = then("Relu")
rectifier = then("Relu", "LeakyRelu", "PRelu")
add = then("Add")
cast = then("Cast")
matmul = any_of("MatMul", "Gemm")
cube = any_of("Conv", "ConvTranspose", "MatMul", "Gemm")
reduction = then(*(name for name in OPERATORS if name.startswith("Reduce")))


def silu(inner: Pattern) -> Pattern:
    return Mul(gated, Sigmoid(inner.bound(gated))) | Swish(inner)


def _is_bias(value: Value) -> bool:
    return value.rank == 1


def biased(inner: Pattern) -> Pattern:
    return Add(inner, ANY.where(_is_bias))


def _is_integer(value: Value) -> bool:
    return value.dtype.is_integer()


def floating(operator: Layer = Conv) -> Pattern:
    return operator(rest()).named(layer).where(lambda value: not _is_integer(value))


def _accumulated(operator: Layer) -> Pattern:
    return maybe(add, operator(rest()).named(layer)).where(_is_integer)


def dequantised(operator: Layer = Conv) -> Pattern:
    factor = DequantizeLinear(ANY.where(lambda value: value.dtype.bitwidth <= 8), rest())
    written_as_qdq = operator(factor, factor, optional(DequantizeLinear(rest()) | ANY)).named(layer)
    return written_as_qdq | then("AscendDequant")(_accumulated(operator))


def requantised(operator: Layer = Conv) -> Pattern:
    return requant(_accumulated(operator))


def result(operator: Layer = Conv) -> Pattern:
    """A layer's result as real numbers, whether or not it is quantised."""
    return dequantised(operator) | floating(operator)


def is_depthwise(node: Node) -> bool:
    return node.name == "Conv" and node.op.operator is not None and 1 < node["group"] == node.output.shape[1]


def is_static(value: Value) -> bool:
    return value.type.shape is not None and all(isinstance(size, int) for size in value.shape)


def fills_blocks(value: Value) -> bool:
    """Whether its channels are whole blocks of the device's layout. ATC runs fp32 as fp16."""
    channels = value.shape[1] if value.rank == 4 else None
    return isinstance(channels, int) and channels % (256 // min(value.dtype.bitwidth, 16)) == 0
