"""Random operators are seeded alike, wherever they are and whatever they are called."""

import onnxruntime
import pytest
from verification_models import model, pair

from eqfuse.files import to_proto
from eqfuse.verification import compare

SIGNATURE = "(float[N,16] x) => (float[N,16] y) <float half = {0.5}, bool on = {1}>"
FUNCTION = '<domain: "local", opset_import: ["" : 18]> Noise (v) => (r) { r = RandomNormalLike(v) }'
BRANCH = """If (on) <then_branch = yes () => (float[N,16] t) { t = RandomNormalLike(x) },
                     else_branch = no () => (float[N,16] e) { e = Identity(x) }>"""


def drawing(body):
    return model(f"{SIGNATURE} {{ {body} }} {FUNCTION}")


@pytest.mark.parametrize(
    "draw", ["RandomNormalLike(x)", "Dropout(x, half, on)", "Bernoulli(p)", "local.Noise(x)", BRANCH]
)
def test_reordered_draws_agree_and_merged_draws_do_not(draw):
    original = drawing(f"p = Sigmoid(x)  a = {draw}  b = {draw}  y = Sub(a, b)")
    assert compare(original, drawing(f"p = Sigmoid(x)  b = {draw}  a = {draw}  y = Sub(a, b)")).reason == ""
    assert compare(original, drawing(f"p = Sigmoid(x)  a = {draw}  y = Sub(a, a)")).status == "mismatch"


def test_renamed_and_inlined_draws_are_paired_by_trying():
    original = drawing("dead = RandomNormalLike(x)  a = local.Noise(x)  b = local.Noise(x)  y = Sub(a, b)")
    assert compare(original, drawing("v = RandomNormalLike(x)  u = RandomNormalLike(x)  y = Sub(u, v)")).verified


def test_a_draw_that_is_repeated_for_each_reader_is_caught():
    original = drawing("a = RandomNormalLike(x)  y = Add(a, a)")
    assert compare(original, drawing("a = RandomNormalLike(x)  b = RandomNormalLike(x)  y = Add(a, b)")).tensor == "y"


def test_a_fault_beside_a_draw_is_located():
    body = "a = RandomNormalLike(x)  t = Tanh(a)  y = Add(t, x)"
    assert compare(drawing(body), drawing(body.replace("Tanh", "Erf"))).tensor == "t"


def test_a_seed_of_the_models_own_must_survive():
    body = "y = RandomNormalLike <seed = 5.0> (x)"
    assert compare(drawing(body), drawing(body)).verified
    assert compare(drawing(body), drawing("y = RandomNormalLike(x)")).status == "mismatch"


def test_a_seeded_draw_that_is_folded_to_its_first_value_is_caught():
    text = "() => (float[4] y) { y = RandomNormal <seed = 5.0, shape = [4]> () }"
    (first,) = onnxruntime.InferenceSession(to_proto(model(text)).SerializeToString()).run(None, {})
    folded = model("() => (float[4] y) { y = Identity(first) }", first=first)
    assert compare(model(text), folded).status == "mismatch"


def test_dropout_may_go_unless_it_is_training():
    text = "(float[64] x) => (float[64] y) <float half = {0.5}, bool on = {0}> { y = Dropout(x, half, on) }"
    assert compare(*pair(text, "Dropout(x, half, on)", "Identity(x)")).verified
    assert not compare(*pair(text.replace("{0}", "{1}"), "Dropout(x, half, on)", "Identity(x)"))
