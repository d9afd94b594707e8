"""Named operators written out in plain ones.

These definitions serve the rules that decompose, and the writing of a named operator in an opset that lacks it.
"""

import math
from collections.abc import Callable
from typing import TypeAlias

from onnx_ir import DataType

from eqfuse.egraph.ops import Add, Cast, Div, Erf, Exp, Mul, ReduceMax, ReduceMean, ReduceSum, Sqrt, Sub, Tanh
from eqfuse.egraph.terms import Node, Value

_Definition: TypeAlias = Callable[[Node], Value | None]
_DEFINITIONS: dict[str, _Definition] = {}

GELU_CUBIC = 0.044715
GELU_SLOPE = math.sqrt(2 / math.pi)


def expand(node: Node) -> Value | None:
    """`node`'s output in plain operators, or None if it has no such form."""
    definition = _DEFINITIONS.get(node.name) if node.op.operator else None
    return definition(node) if definition else None


def _defines(name: str) -> Callable[[_Definition], _Definition]:
    return lambda definition: _DEFINITIONS.setdefault(name, definition)


def _cast(x: Value, dtype: DataType) -> Value:
    return x if x.dtype == dtype else Cast(x, to=dtype.value)


@_defines("Softmax")
def _softmax(node: Node) -> Value | None:
    x, axes = node.inputs[0], [node["axis"]]
    if x.shape[node["axis"]] == 0:
        return None
    weights = Exp(Sub(x, ReduceMax(x, axes=axes)))
    return Div(weights, ReduceSum(weights, axes=axes))


@_defines("LayerNormalization")
def _layer_normalization(node: Node) -> Value | None:
    x, scale, bias = node.inputs[0], node.inputs[1], node.input(2)
    if 0 in x.shape:
        return None
    axes = range(node["axis"], x.rank)
    wide = x if x.dtype == DataType.DOUBLE else _cast(x, DataType.FLOAT)  # squares overflow in half precision
    centred = Sub(wide, ReduceMean(wide, axes=axes))
    deviation = Sqrt(Add(ReduceMean(Mul(centred, centred), axes=axes), node["epsilon"]))
    scaled = Mul(_cast(Div(centred, deviation), x.dtype), scale)
    return scaled if bias is None else Add(scaled, bias)


@_defines("Gelu")
def _gelu(node: Node) -> Value:
    x = node.inputs[0]
    if node["approximate"] == "tanh":
        gate = Tanh(Mul(Add(x, Mul(Mul(Mul(x, x), x), GELU_CUBIC)), GELU_SLOPE))
    else:
        gate = Erf(Div(x, math.sqrt(2)))
    return Mul(Mul(x, Add(gate, 1)), 0.5)
