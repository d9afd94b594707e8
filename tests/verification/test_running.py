"""Models that do not load, run or end, interfaces that differ, and large models."""

import signal
import tempfile
import threading

import onnx_ir as ir
import pytest
from verification_models import model, normal, pair

from eqfuse.files import load_model
from eqfuse.verification import compare, runtime

TWO = "(float[N] a, float[N] b) => (float[N] y, float[N] z) { y = Sub(a, b)  z = Neg(a) }"
LOOP = """(float[1] x) => (float[1] y) <int64 n = {3}> {
    y = Loop (n, "", x) <body = step (int64 i, bool go, float[1] a) => (bool on, float[1] b) {
        on = Identity(go)  b = Neg(a) }> }"""
ENDLESS = LOOP.replace("{3}", f"{{{2**62}}}")


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("float[N] a, float[N] b", "float[N] b, float[N] a", "inputs come in the order"),
        ("float[N] y, float[N] z", "float[N] z, float[N] y", "outputs come in the order"),
        ("float[N] b)", "float[N] b, float[N] c)", "input 'c'"),
        (", float[N] z", "", "no output 'z'"),
        ("float[N] z", "double[N] z", "DOUBLE instead of FLOAT"),
        ("Neg(a)", "local.Missing(a)", "cannot load the candidate"),
        ("float[N] a", "float[2] a", "cannot run the candidate at N="),
    ],
)
def test_a_candidate_that_cannot_stand_in_is_a_mismatch(old, new, words, capfd):
    verdict = compare(*pair(TWO, old, new))
    assert verdict.status == "mismatch" and words in verdict.reason
    assert capfd.readouterr() == ("", "")


def test_initializers_may_leave_the_inputs_only_when_they_were_constants():
    def version(number, inputs):
        graph = f"g ({inputs}) => (float[1] y) <float[1] w = {{2}}> {{ y = Add(x, w) }}"
        return ir.from_onnx_text(f'<ir_version: {number}, opset_import: ["" : 8]> {graph}')

    assert compare(version(3, "float[1] x, float[1] w"), version(8, "float[1] x")).verified
    assert compare(version(4, "float[1] x, float[1] w"), version(8, "float[1] x")).status == "mismatch"


def test_an_original_that_does_not_load_is_unverified_with_the_reason():
    for subject, words in [(model(TWO.replace("Neg", "local.Missing")), "Missing"), (model(TWO, opset=99), "pset 99")]:
        verdict = compare(subject, subject)
        assert (verdict.status, bool(verdict)) == ("unverified", False)
        assert words in verdict.reason and ".cc:" not in verdict.reason and ".h:" not in verdict.reason


def test_a_loop_that_does_not_end_is_cut_short(monkeypatch):
    monkeypatch.setattr(runtime, "LOOP_SECONDS", 0.2)
    verdict = compare(model(ENDLESS), model(ENDLESS))
    assert verdict.status == "unverified" and "still running" in verdict.reason
    assert compare(model(LOOP), model(ENDLESS)).status == "mismatch"


def test_ctrl_c_ends_the_run_and_its_process_and_leaves_no_files(monkeypatch, tmp_path):
    monkeypatch.setattr(runtime, "SMALL_MODEL_BYTES", 0)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert compare(model(TWO), model(TWO)).verified
    worker, endless = runtime._idle_workers[-1], model(ENDLESS)
    threading.Timer(0.3, signal.pthread_kill, (threading.main_thread().ident, signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        compare(endless, endless)
    assert not worker.alive and not list(tmp_path.iterdir())
    assert compare(model(TWO), model(TWO)).verified


def test_a_crash_of_onnxruntime_fails_one_run_only():
    assert compare(model(TWO), model(TWO)).verified
    crash = threading.Timer(0.3, runtime._idle_workers[-1]._process.kill)
    models = model(LOOP), model(ENDLESS)
    crash.start()
    assert "crashed" in compare(*models).reason
    assert compare(model(TWO), model(TWO)).verified


@pytest.mark.parametrize("small_model_bytes", [0, runtime.SMALL_MODEL_BYTES])
def test_external_weights_reach_onnxruntime_as_bytes_and_as_a_file(monkeypatch, tmp_path, small_model_bytes):
    monkeypatch.setattr(runtime, "SMALL_MODEL_BYTES", small_model_bytes)
    text = "(float[N,64] x) => (float[N,64] y) { m = MatMul(x, w)  t = Tanh(m)  y = Neg(t) }"
    original, wrong = pair(text, "Tanh", "Erf", w=normal(64, 64))
    ir.save(original, tmp_path / "model.onnx", external_data="model.data")
    assert compare(load_model(tmp_path / "model.onnx"), original).verified
    assert compare(load_model(tmp_path / "model.onnx"), wrong).tensor == "t"
