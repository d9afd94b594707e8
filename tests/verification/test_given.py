"""Inputs that the user supplies."""

import numpy as np
import pytest
from verification_models import model, pair

from eqfuse.egraph.errors import InputError
from eqfuse.verification import compare

NEEDLE = """(int32[N,2] key, float[N,2] x) => (float[N,2] y) <int32 secret = {12345}> {
    found = Equal(key, secret)  t = Tanh(x)  y = Where(found, t, x) }"""


def test_given_values_are_used_and_the_rest_is_invented_to_fit(tmp_path):
    models = pair(NEEDLE, "Tanh", "Neg")
    assert compare(*models).verified
    feed = {"key": np.full((11, 2), 12345, np.int64)}
    np.savez(tmp_path / "feed.npz", **feed)
    for inputs in (feed, tmp_path / "feed.npz", str(tmp_path / "feed.npz")):
        verdict = compare(*models, inputs=inputs)
        assert (verdict.status, verdict.sizes) == ("mismatch", ({"N": 11},))


def test_given_values_that_do_not_run_leave_the_model_unverified():
    subject = model("(int64[1] i) => (float[1] y) <float[2] table = {1, 2}> { y = Gather(table, i) }")
    verdict = compare(subject, subject, inputs={"i": np.array([5])})
    assert verdict.status == "unverified" and "out of data bounds" in verdict.reason


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": {"keys": np.zeros((1, 2))}}, "did you mean 'key'"),
        ({"inputs": {"x": np.zeros((1, 3))}}, r"'x' .* has shape \[1, 3\]"),
        ({"inputs": {"x": np.zeros(2)}}, r"'x' .* has shape \[2\]"),
        ({"inputs": {"x": [[1, 2], [3]]}}, "rows of different lengths"),
        ({"inputs": {"key": np.full((1, 2), 0.5)}}, "not int32"),
        ({"inputs": {"key": np.full((1, 2), 2**40)}}, "not int32"),
        ({"inputs": {"x": np.full((1, 2), "a")}}, "not float"),
        ({"inputs": {"x": np.zeros((1, 2))}, "input_shapes": {"x": [4, 2]}}, r"give it the shape \[4,2\]"),
        ({"input_shapes": {"z": [1, 2]}}, "no input named 'z'"),
        ({"input_shapes": {"x": [1, 3]}}, "cannot have shape"),
    ],
)
def test_inputs_that_do_not_fit_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        compare(model(NEEDLE), model(NEEDLE), **options)


@pytest.mark.parametrize("name", ["missing.npz", "empty.npz", "text.npz", "cut.npz", "bare.npy", "pickled.npz"])
def test_a_file_that_is_no_feed_is_refused_by_name(tmp_path, name):
    (tmp_path / "empty.npz").touch()
    (tmp_path / "text.npz").write_text("x = 1, 2")
    np.save(tmp_path / "bare.npy", np.zeros(2))
    np.savez(tmp_path / "pickled.npz", x=np.array([{}]))
    (tmp_path / "cut.npz").write_bytes((tmp_path / "pickled.npz").read_bytes()[:60])
    with pytest.raises(InputError, match=name):
        compare(model(NEEDLE), model(NEEDLE), inputs=tmp_path / name)
