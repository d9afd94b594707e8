"""Invented inputs run, and show what they should."""

import numpy as np
import pytest
from verification_models import model, normal, pair

from eqfuse.verification import compare
from eqfuse.verification.feeds import Inventor, find_cases
from eqfuse.verification.runtime import Runtime


def cases_of(subject, priced=None):
    with Runtime(replay_draws=False) as runtime:
        return find_cases(runtime, subject, Inventor(subject, {}, {}, priced or {}))


@pytest.mark.parametrize("priced", [{}, {"B": 2, "S": 7, "T": 6}, {"B": 3, "S": 8, "T": 9}])
def test_two_sizes_of_each_dimension_differ_from_each_other_and_from_the_priced_ones(priced):
    subject = model("(float[B,S,T] x) => (float[B,S,T] y) { y = Tanh(x) }")
    first, second, *_ = compare(subject, subject, dims=priced).sizes
    assert len(set(first.values())) == len(set(second.values())) == 3
    for name in "BST":
        assert len({first[name], second[name], priced.get(name), 1}) == 4


def test_a_fault_that_shows_only_at_size_one_is_caught():
    text = "(float[B,1,4] x) => (float[] y) <int64[1] one = {1}> { y = Squeeze(x, one) }"
    assert compare(*pair(text, "Squeeze(x, one)", "Squeeze(x)")).status == "mismatch"


def test_fixed_shapes_are_the_only_ones_tried():
    original, fixed = pair("(float[B,S] x, float[B,T] u) => (float[B,S] y) { y = Tanh(x) }", "[B,S] x", "[5,4] x")
    verdict = compare(original, fixed, input_shapes={"x": [5, 4]})
    assert verdict.verified
    assert {sizes["B"] for sizes in verdict.sizes} == {5}
    assert len({sizes["T"] for sizes in verdict.sizes}) > 1
    assert compare(original, fixed).status == "mismatch"


def test_indices_fill_the_range_of_the_table_through_casts_offsets_and_functions():
    text = """(int32[B,S] a, int64[B,S] b) => (float[N,4] y) <int64[1] flat = {-1}, int64 two = {2}> {
        wide = Cast <to = 7> (a)
        moved = Add(wide, two)
        u = local.Lookup(words, moved, flat)
        v = local.Lookup(kinds, b, flat)
        y = Add(u, v)
    }
    <domain: "local", opset_import: ["" : 18]>
    Lookup (table, ids, flat) => (rows) { row = Reshape(ids, flat) rows = Gather(table, row) }"""
    cases = cases_of(model(text, words=normal(50, 4), kinds=normal(2, 4)))
    words, kinds = (np.concatenate([case.feed[name].ravel() for case in cases]) for name in "ab")
    assert words.min() >= 0 and 40 < words.max() < 48
    assert set(kinds) == {0, 1}


@pytest.mark.parametrize(
    "text",
    [
        "(int64[B,S] m) => (bool[B,S] y) { y = Cast <to = 9> (m) }",
        "(int64[B,S] m) => (float[B,S] y) <float one = {1}> { f = Cast <to = 1> (m) y = Sub(one, f) }",
        "(float[B,S] mask) => (float[B,S] y) { y = Neg(mask) }",
    ],
)
def test_masks_are_padded_on_the_right_and_on_the_left(text):
    right, left, _ = (next(iter(case.feed.values())) for case in cases_of(model(text)))
    assert right[:, 0].all() and not right[:, -1].all() and (np.diff(right) <= 0).all()
    assert left[:, -1].all() and not left[:, 0].all() and (np.diff(left) >= 0).all()


@pytest.mark.parametrize("total", ["total", '"past + 1"', "?"])
def test_a_decoder_mask_covers_the_cache_and_the_new_tokens(total):
    text = f"""(int64[B,S] ids, int64[B,{total}] mask, int64[B,S] position_ids, float[B,past,4] k) => (float[B,?,4] y)
    <int64[1] last = {{2}}> {{
        e = Gather(words, ids)
        p = Gather(places, position_ids)
        new = Add(e, p)
        keys = Concat <axis = 1> (k, new)
        m = Cast <to = 1> (mask)
        column = Unsqueeze(m, last)
        y = Mul(keys, column)
    }}"""
    for case in cases_of(model(text, words=normal(9, 4), places=normal(64, 4)))[:2]:
        past, current = case.feed["k"].shape[1], case.feed["ids"].shape[1]
        assert min(past, current) > 1 and case.feed["mask"].shape[1] == past + current
        assert case.feed["position_ids"][0].tolist() == list(range(past, past + current))


def test_lengths_fit_the_sequence_and_settings_are_positive():
    text = """(float[B,S] x, int64[B] n, float[3] knobs) => (float[B,S] y)
    <int64 zero = {0}, int64 one = {1}, int64[1] axis = {1}> {
        shape = Shape(x)
        size = Gather(shape, one)
        steps = Range(zero, size, one)
        column = Unsqueeze(n, axis)
        keep = Less(steps, column)
        knob = Gather(knobs, one)
        y = Where(keep, x, knob)
    }"""
    for case in cases_of(model(text)):
        assert case.feed["n"].max() == case.sizes["S"] and case.feed["n"].min() > 0
        assert case.feed["knobs"].min() > 0


SITUATIONS = {
    "an image with free channels and a large window": """(float[N,C,H,W] x) => (float[N,2,?,?] y)
        <float[2,3,1,1] w = {1, 2, 3, -1, 0.5, 2}> {
        c = Conv <strides = [16, 16]> (x, w)  p = Conv(c, big)  y = Tanh(p) }""",
    "unnamed dimensions that must agree": """(float[?,?] a, float[?,?] b) => (float[?,?] y) {
        s = Add(a, b)  y = Tanh(s) }""",
    "a dimension that a weight dictates": """(float[N,K] a) => (float[N,1] y) <float[5,1] w = {1, 0, -1, 0.5, 0}> {
        s = MatMul(a, w)  y = Tanh(s) }""",
    "a size that must be a multiple of 8": """(float[N,S] a) => (float[N,?,8] y) <int64[3] to = {0, -1, 8}> {
        s = Reshape(a, to)  y = Tanh(s) }""",
    "an unknown rank": "(float[] x) => (float[] y) { t = Transpose <perm = [2, 0, 1]> (x)  y = Tanh(t) }",
    "a target shape": "(float[N,6] x, int64[3] to) => (float[] y) { t = Reshape(x, to)  y = Tanh(t) }",
    "a size": "(float[1] x, int64[2] size) => (float[] y) { t = Expand(x, size)  y = Tanh(t) }",
    "scales of a Resize": """(float[2,3,4,4] x, float[4] by) => (float[] y) {
        t = Resize <mode = "linear"> (x, "", by)  y = Tanh(t) }""",
    "slice bounds": """(float[9,9] x, int64[2] a, int64[2] b, int64[2] axes) => (float[] y) {
        t = Slice(x, a, b, axes)  y = Tanh(t) }""",
    "a loop count": """(int64 n, float[3] x) => (float[3] y) {
        y = Loop (n, "", x) <body = step (int64 i, bool go, float[3] a) => (bool on, float[3] b) {
            on = Identity(go)  b = Tanh(a) }> }""",
    "an integer divisor": """(int64[40] a, int64[40] b) => (float[40] y) {
        q = Div(a, b)  f = Cast <to = 1> (q)  y = Tanh(f) }""",
    "a sequence in and out": """(seq(float[N,2]) s) => (seq(float[?,2]) y) {
        c = ConcatFromSequence <axis = 0> (s)  t = Tanh(c)  y = SequenceInsert(s, t) }""",
    "an optional that is present": """(optional(float[3]) o) => (float[3] y) {
        x = OptionalGetElement(o)  y = Tanh(x) }""",
    "an optional that is absent": """(optional(float[3]) o, float[3] x) => (float[3] y) {
        has = OptionalHasElement(o)
        y = If (has) <then_branch = a () => (float[3] t) { t = Neg(x) },
                      else_branch = b () => (float[3] e) { e = Tanh(x) }> }""",
    "two switches": """(bool p, bool q, float[3] x) => (float[3] y) {
        both = Or(p, q)  t = Tanh(x)  y = Where(both, x, t) }""",
    "strings that hold numbers": """(string[N] s) => (string[N] same, float[N] y) {
        same = Identity(s)  f = Cast <to = 1> (s)  y = Tanh(f) }""",
    "bfloat16 in and out": """(bfloat16[N] x) => (bfloat16[N] y, float[N] f) {
        f = Cast <to = 1> (x)  t = Tanh(f)  y = Cast <to = 16> (t) }""",
    "a map out": """(float[N,2] x) => (seq(map(int64, float)) y) {
        t = Tanh(x)  y = ai.onnx.ml.ZipMap <classlabels_int64s = [4, 7]> (t) }""",
    "all NaN unless positive": """(float[64,N] x) => (float y) {
        l = Log(x)  m = ReduceMean <keepdims = 0> (l)  y = Tanh(m) }""",
    "empty unless large": """(float[8] x) => (float[?] y) <float limit = {50}, float shrink = {200}> {
        big = Greater(x, limit)  kept = Compress(x, big)  s = Div(kept, shrink)  y = Tanh(s) }""",
}


@pytest.mark.parametrize("situation", SITUATIONS)
def test_the_feeds_run_and_expose_a_wrong_operator(situation):
    weights = {"big": normal(2, 2, 7, 7, scale=0.02)} if "image" in situation else {}
    original, wrong = pair(SITUATIONS[situation], "Tanh", "Softsign", **weights)
    assert compare(original, original).reason == ""
    verdict = compare(original, wrong)
    assert verdict.status == "mismatch" and verdict.tensor is not None


def test_the_priced_sizes_are_a_last_resort():
    subject = model("(float[N,S] x) => (float[N,77] y) <int64[2] to = {0, 77}> { y = Reshape(x, to) }")
    assert compare(subject, subject).status == "unverified"
    verdict = compare(subject, subject, dims={"S": 77})
    assert verdict.verified and {sizes["S"] for sizes in verdict.sizes} == {77}


def test_an_output_that_is_always_nan_proves_nothing():
    subject = model("(float[4] x) => (float[4] y) { z = Sub(x, x)  y = Div(z, z) }")
    verdict = compare(subject, subject)
    assert verdict.status == "unverified" and "'y' is empty or all NaN" in verdict.reason
