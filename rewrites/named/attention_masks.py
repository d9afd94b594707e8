"""Masks for the standard Attention operator, which onnxruntime does not simply add to the scores.

It wants the last two sizes in full, and it gives 0 for a row whose mask is nowhere above the lowest float. Written out,
a row of -inf gives NaN unless the model guards against that, so we make it NaN. A row of the lowest float32 absorbs the
scores and gives a mean of the values, which raising it by one step restores. The lowest float16 absorbs nothing in the
single precision that onnxruntime adds in, so there each row is shifted up to 0. All layers share these few operators.
"""

import math

import numpy as np
from onnx_ir import DataType

from eqfuse.egraph import sizes
from eqfuse.egraph.building import constant
from eqfuse.egraph.dims import Dim
from eqfuse.egraph.ops import Add, Equal, Expand, Max, ReduceMax, Sub, Unsqueeze, Where
from eqfuse.egraph.patterns import uniform
from eqfuse.egraph.terms import Node, Value
from eqfuse.rewrites.named.tracing import Tracer

_LOWEST = float(np.finfo(np.float32).min)
_NEXT_LOWEST = float(np.nextafter(np.float32(_LOWEST), np.float32(0)))


def standard_mask(tracer: Tracer, mask: Value, queries: Dim, keys: Dim, *, guarded: bool) -> Value | None:
    """A mask with which the standard operator gives what the written-out form gives with `mask`."""
    mask = mask if mask.rank else Unsqueeze(mask, axes=[0])
    mask = (_raised if mask.dtype == DataType.FLOAT else _shifted)(mask, _choice(tracer, mask, guarded), guarded)
    if mask.shape[-2:] == (queries, keys):
        return mask
    extent = sizes.size_vector(tracer.graph, (queries, 1) if mask.shape[-1] == keys else (queries, keys))
    return extent and Expand(mask, extent)


def _choice(tracer: Tracer, mask: Value, guarded: bool) -> Node | None:
    """The Where that makes `mask` of two numbers, if no row of it has to become NaN."""
    node = tracer.origin(mask) if mask.id >= 0 else next(iter(mask.nodes), None)
    if node is None or node.name != "Where":
        return None
    return node if None not in _levels(node) and (guarded or -math.inf not in _levels(node)) else None


def _levels(choice: Node) -> set[float | None]:
    return set(map(uniform, choice.inputs[1:]))


def _rows_reach(mask: Value, level: float) -> bool:
    """Whether `mask` is a constant with `level` or more in each row."""
    return mask.const is not None and bool((mask.const.array() >= level).any(axis=-1).all())


def _raised(mask: Value, choice: Node | None, guarded: bool) -> Value:
    if _rows_reach(mask, _NEXT_LOWEST) or (choice and _LOWEST not in _levels(choice)):
        return mask
    if choice and _NEXT_LOWEST not in _levels(choice):
        operands = [Add(x, _NEXT_LOWEST - _LOWEST) if uniform(x) == _LOWEST else x for x in choice.inputs]
        return Where(*operands)
    top = ReduceMax(mask, axes=[-1])
    otherwise = constant(0, mask.dtype) if guarded else Sub(top, top)  # NaN where `top` is -inf
    return Add(mask, Where(Equal(top, _LOWEST), _NEXT_LOWEST - _LOWEST, otherwise))


def _shifted(mask: Value, choice: Node | None, guarded: bool) -> Value:
    if _rows_reach(mask, 0) or (choice and _levels(choice) <= {0, -math.inf}):
        return mask
    top = ReduceMax(mask, axes=[-1])
    return Sub(mask, Max(top, float(np.finfo(np.float16).min)) if guarded else top)
