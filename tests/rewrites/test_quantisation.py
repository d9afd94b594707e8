"""Quantised layers keep their form unless `remove_qdq` is asked for."""

import numpy as np
from layer_models import model, scalar
from models import operators, run, simplify

import eqfuse


def quantised(zero):
    body = """
        m = Mul(x, k)  q = QuantizeLinear(m, s, z)  d = DequantizeLinear(q, s, z)  w = DequantizeLinear(wq, s)
        c = Conv(d, w)  y = Mul(c, k)
    """
    weights = {"s": scalar(0.25), "z": scalar(zero, np.int8), "k": scalar(3), "wq": np.int8([[[4]]])}
    return model(body, "N,1,8", "N,1,8", **weights)


def test_nothing_folds_through_quantisation():
    original = quantised(zero=0)
    assert operators(simplify(original).model) == operators(original)


def test_removing_pairs_reports_the_error_instead_of_failing():
    result = eqfuse.optimize(quantised(zero=0), target="nodes", emit="flat", enable=["remove_qdq"])
    assert "QuantizeLinear" not in operators(result.model)
    assert not result.report["verified"]
    assert result.report["verification"]["status"] == "mismatch"


def test_a_relu_that_saturation_stood_for_comes_back():
    result = eqfuse.optimize(quantised(zero=-128), target="nodes", emit="flat", enable=["remove_qdq"])
    assert "QuantizeLinear" not in operators(result.model)
    x = np.arange(-4, 4, dtype=np.float32).reshape(1, 1, 8)
    np.testing.assert_allclose(run(result.model, {"x": x})[0], 9 * np.maximum(x, 0))
