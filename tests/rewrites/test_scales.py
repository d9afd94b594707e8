"""Scales, shifts and BatchNormalizations end in weights, whether those are stored, shared or generated."""

import numpy as np
import pytest
from layer_models import NORM, SCALED_AFTER, SCALED_BEFORE, attention, ints, model, scalar
from models import operators, simplify


def test_steps_on_both_sides_leave_one_conv():
    body = """
        a = Sub(x, t)  c = Div(a, var1)  d = Conv(c, w)
        n = BatchNormalization(d, g, h, mean, var)  e = Mul(n, s)  y = Add(e, s)
    """
    weights = {"t": (2, 1), "var1": np.float32([[2], [3]]), "w": (4, 2, 3), "s": (4, 1), **NORM}
    result = simplify(model(body, "N,2,5", "N,4,3", **weights))
    assert operators(result.model) == {"Conv": 1}
    assert len(result.report["kernels"][0]["sources"]) == 6


def test_a_shift_stays_before_a_padded_conv():
    body = "a = Sub(x, t)  c = Mul(a, s)  y = Conv <pads = [1, 1]> (c, w)"
    result = simplify(model(body, "N,2,5", "N,4,5", t=(2, 1), s=(2, 1), w=(4, 2, 3)))
    assert operators(result.model) == {"Sub": 1, "Conv": 1}


def test_steps_without_a_layer_become_one_batch_norm():
    body = "n = BatchNormalization(x, g, h, mean, var)  a = Mul(n, s)  y = Add(a, t)"
    result = simplify(model(body, "N,4,L", "N,4,L", s=(4, 1), t=(4, 1), **NORM))
    assert operators(result.model) == {"BatchNormalization": 1}


def test_a_written_out_norm_gives_its_scale_and_bias_to_each_reader():
    body = """
        t = Tanh(x)  a = Mul(t, g)  n = Add(a, h)
        p = MatMul(n, w)  q = Add(p, b)  r = MatMul(n, v)  y = Mul(q, r)
    """
    result = simplify(model(body, "B,S,4", "B,S,3", g=(4,), h=(4,), w=(4, 3), v=(4, 3), b=(3,)))
    assert operators(result.model) == {"Tanh": 1, "MatMul": 1, "Add": 1, "Split": 1, "Mul": 1}


@pytest.mark.parametrize("merged", [False, True])
@pytest.mark.parametrize("scores", [SCALED_AFTER, SCALED_BEFORE])
def test_the_attention_scale_goes_into_the_weights(scores, merged):
    found = operators(simplify(attention(scores, merged)).model)
    assert found == {"MatMul": 3, "Add": 1, "Reshape": 1, "Transpose": 2, "Split": 1, "Softmax": 1}


def test_generated_weights_stay_generated():
    body = """
        w = ConstantOfShape <value = float[1] {0.02}> (size)
        p = ConstantOfShape <value = float[1] {0.5}> (channels)
        c = Conv(x, w)  y = BatchNormalization(c, p, p, p, p)
    """
    result = simplify(model(body, "N,64,3", "N,256,1", size=ints(256, 64, 3), channels=ints(256)))
    assert operators(result.model) == {"ConstantOfShape": 2, "Conv": 1}
    assert result.model.ByteSize() < 1000


def test_a_large_shared_weight_is_not_copied():
    body = "a = MatMul(x, w)  b = Mul(a, s)  t = Tanh(b)  y = MatMul(t, w)"
    original = model(body, "N,600", "N,600", w=(600, 600), s=scalar(0.01))
    result = simplify(original, target="Ascend310P3")
    assert result.model.ByteSize() < 1.01 * original.ByteSize()
    assert not any("w" in node.input for node in result.model.graph.node if node.op_type == "Mul")
