"""Constant scales and shifts disappear into the weights of a linear layer, from either side.

    (x·W + b) * s + t = x·(W * s) + (b * s + t)        s and t per output channel
    (x * s + t)·W + b = x·(s * W) + (t·W + b)          s and t per input channel

The second needs t = 0 where the layer pads, since the padding would have been shifted too.
"""

from eqfuse.egraph.graph import EGraph
from eqfuse.egraph.rules import rule
from eqfuse.egraph.terms import Node, Value
from eqfuse.rewrites.affine import Affine, batch_norm, scaling, shifting, step
from eqfuse.rewrites.layers import Layer, linear


def _fold_after(graph: EGraph, step: Node, product: Node, bias: Value | None) -> Value | None:
    layer, affine = Layer.of(product, bias), Affine.of(step)
    if layer is None or affine is None or layer.is_in(graph, step.output):
        return None
    folded = layer.followed_by(affine)
    return folded and folded.build()


@rule(batch_norm(linear()).named(step))
def fold_batch_norm(graph: EGraph, step: Node, product: Node, bias: Value | None) -> Value | None:
    """A BatchNormalization after a Conv, ConvTranspose, MatMul or Gemm goes into its weights and bias."""
    return _fold_after(graph, step, product, bias)


@rule(scaling(linear()))
def fold_scale(graph: EGraph, step: Node, product: Node, bias: Value | None) -> Value | None:
    """A scale per channel after a Conv, ConvTranspose, MatMul or Gemm goes into its weights and bias."""
    return _fold_after(graph, step, product, bias)


@rule(shifting(linear()))
def fold_bias(graph: EGraph, step: Node, product: Node, bias: Value | None) -> Value | None:
    """A shift per channel after a Conv, ConvTranspose, MatMul or Gemm goes into its bias."""
    return _fold_after(graph, step, product, bias)
