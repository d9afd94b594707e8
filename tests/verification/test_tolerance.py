"""Other rounding passes; subtle faults do not, and are traced to their tensor."""

import numpy as np
import pytest
from verification_models import model, normal, pair

from eqfuse.verification import compare
from eqfuse.verification.deviation import deviation

LAYER = """
    n{i} = LayerNormalization <epsilon = 0.000001> (h{i}, gain)
    t{i} = Transpose <perm = [0, 2, 1]> (n{i})
    s{i} = MatMul(n{i}, t{i})
    d{i} = Div(s{i}, width)
    k{i} = Add(d{i}, penalty)
    p{i} = Softmax(k{i})
    a{i} = MatMul(p{i}, n{i})
    u{i} = MatMul(a{i}, w)
    b{i} = Add(u{i}, bias)
    g{i} = Gelu(b{i})
    h{j} = Add(h{i}, g{i})"""
ENCODER = f"""(int64[B,S] ids, int64[B,S] mask) => (float[B,S,64] h3)
<float width = {{24}}, float zero = {{0}}, float low = {{-1e30}}, int64[1] axis = {{1}}> {{
    h0 = Gather(words, ids)
    keep = Cast <to = 9> (mask)
    flat = Where(keep, zero, low)
    penalty = Unsqueeze(flat, axis)
    {"".join(LAYER.format(i=i, j=i + 1) for i in range(3))}
}}"""
WEIGHTS = {
    "words": normal(99, 64, scale=0.05),
    "gain": 1 + normal(64, scale=0.1),
    "bias": normal(64, scale=0.01),
    "w": normal(64, 64, scale=0.2),
}


@pytest.mark.parametrize(
    ("old", "new", "tensor"),
    [
        ("0.000001> (h0", "0.00001> (h0", "n0"),
        ("Gelu(b1)", 'Gelu <approximate = "tanh"> (b1)', "g1"),
        ("Add(u1, bias)", "Identity(u1)", "b1"),
        ("Softmax(k1)", "Softmax(d1)", "p1"),
    ],
)
def test_a_subtle_fault_in_one_layer_is_caught_and_located(old, new, tensor):
    verdict = compare(*pair(ENCODER, old, new, opset=20, **WEIGHTS))
    assert (verdict.status, verdict.tensor) == ("mismatch", tensor)
    assert verdict.max_error > 0 and repr(tensor) in verdict.reason and not verdict


def test_other_rounding_upstream_is_not_blamed():
    reordered = ENCODER.replace("a0 = MatMul(p0, n0)", "v = MatMul(n0, w)").replace("MatMul(a0, w)", "MatMul(p0, v)")
    original = model(ENCODER, 20, **WEIGHTS)
    verdict = compare(original, model(reordered, 20, **WEIGHTS))
    assert verdict and 0 < verdict.max_error < 1e-4
    assert compare(original, model(reordered.replace("Add(u2, bias)", "Identity(u2)"), 20, **WEIGHTS)).tensor == "b2"


DIVISION, PRODUCT = "t = Div(x, k)", "r = Reciprocal(k)  t = Mul(x, r)"
MAGNIFIER = "(float[99] x) => (float[99] y) <float k = {3}> { t = Div(x, k)  u = Mul(t, far)  y = Sin(u) }"
QUANTISER = """(int64[N] ids) => (int8[N,200] y) <float k = {3}, float step = {0.007}> {
    x = Gather(words, ids)  t = Div(x, k)  y = QuantizeLinear(t, step, zero) }"""


def test_a_model_that_magnifies_rounding_gets_a_wider_tolerance():
    verdict = compare(*pair(MAGNIFIER, DIVISION, PRODUCT, far=np.float32(3000)))
    assert verdict.verified and verdict.max_error > 1e-4


def test_a_model_that_rounding_scrambles_is_unverified():
    verdict = compare(*pair(MAGNIFIER, DIVISION, PRODUCT, far=np.float32(1e12)))
    assert verdict.status == "unverified" and "Rounding alone" in verdict.reason


def test_rounding_may_flip_a_step_of_quantisation_but_a_wrong_scale_may_not():
    words = normal(2, 200)
    words[:, :12] = (np.arange(12) + 0.5) * 0.007 * 3  # On the edge between two steps.
    verdict = compare(*pair(QUANTISER, DIVISION, PRODUCT, words=words, zero=np.int8(0)))
    assert (verdict.status, verdict.max_error) == ("verified", 1)
    verdict = compare(*pair(QUANTISER, "{0.007}", "{0.00705}", words=words, zero=np.int8(0)))
    assert (verdict.status, verdict.max_error) == ("mismatch", 1)


def test_a_float16_chain_that_ran_in_float32_may_round_midway():
    text = "(float16[N,64] x) => (float16[N,64] y) { a = Add(x, offset)  b = Sub(a, offset)  y = Erf(b) }"
    stored = "t = Transpose(a)  u = Transpose(t)  b = Sub(u, offset)"
    verdict = compare(*pair(text, "b = Sub(a, offset)", stored, offset=np.float16(20.3)))
    assert verdict.verified and verdict.max_error > 4e-3
    assert compare(*pair(text, "Erf", "Tanh", offset=np.float16(2.3))).status == "mismatch"


def test_rounding_inside_a_branch_is_measured_too():
    text = """(int64[N] ids, bool go) => (float[N,99] y) <float k = {3}, float far = {3000}> {
        y = If (go) <else_branch = b () => (float[N,99] e) { e = Gather(words, ids) },
                     then_branch = a () => (float[N,99] s) {
            x = Gather(words, ids)  t = Div(x, k)  u = Mul(t, far)  s = Sin(u) }> }"""
    verdict = compare(*pair(text, DIVISION, PRODUCT, words=normal(9, 99)))
    assert verdict.verified and verdict.max_error > 1e-4


@pytest.mark.parametrize(
    ("expected", "actual", "agree"),
    [
        (np.float32([1, np.nan, np.inf]), np.float32([1.0000001, -np.nan, np.inf]), True),
        (np.float32([1, np.nan]), np.float32([np.nan, 1]), False),
        (np.float32([1, np.inf]), np.float32([1, -np.inf]), False),
        (np.float32([1, np.inf]), np.float32([1, 3e38]), False),
        (np.float32([1, -3e38, -3e38]), np.float32([1.001, -3e38, -3e38]), False),
        (np.float32([1e-12, 2e-12]), np.float32([1e-12, 3e-12]), False),
        (np.float16([1, 2]), np.float16([1.001, 2]), True),
        (np.float32([1, 2]), np.float32([1.001, 2]), False),
        (np.float64([1, 2]), np.float64([1.0000001, 2]), False),
        (np.int64([2**62]), np.int64([2**62 + 1]), False),
        (np.float32([1]), np.float32([[1]]), False),
        (np.float32([1]), np.float64([1]), False),
        ([np.float32([1]), np.float32([2, 3])], [np.float32([1, 2]), np.float32([3])], False),
        (None, np.float32([]), False),
    ],
)
def test_what_the_type_alone_allows(expected, actual, agree):
    assert deviation(expected, actual).negligible is agree
