"""Shape, layout and pointwise rules at work together, and at the sizes and values where they could go wrong."""

import importlib
import itertools

import numpy as np
import onnx
import pytest
from models import operators, run, simplify
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException
from snippets import snippet

import eqfuse

FAMILIES = ["shapes", "views", "transposes", "expands", "lookups", "slices", "padding", "clamps", "arithmetic", "masks"]
EXAMPLES = [
    pytest.param(model, id=f"{name}-{i}")
    for family in FAMILIES
    for name, models in importlib.import_module(f"rule_cases.{family}").EXAMPLES.items()
    for i, model in enumerate(models if family == "shapes" else models[:1])
]
LAST, FIRST = "Transpose <perm = [0, 2, 3, 1]>", "Transpose <perm = [0, 3, 1, 2]>"
SAME = "Conv <pads = [1, 1, 1, 1]>"


def awkward_feeds(model):
    """Inputs with each dynamic size at 0, 1 and 3, and floats that are not all finite."""
    rng = np.random.default_rng(0)
    types = {value.name: value.type.tensor_type for value in model.graph.input}
    names = sorted({dim.dim_param for tensor in types.values() for dim in tensor.shape.dim} - {""})
    for choice in itertools.product([0, 1, 3], repeat=len(names)):
        sizes, feeds = dict(zip(names, choice, strict=True)), {}
        for name, tensor in types.items():
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
            array = rng.integers(-4, 5, [sizes.get(dim.dim_param, dim.dim_value) for dim in tensor.shape.dim])
            feeds[name] = array.astype(dtype)
            if dtype.kind == "f" and not {"MaxPool", "ReduceMax", "ArgMax", "QuantizeLinear"} & set(operators(model)):
                feeds[name].flat[:3] = [np.nan, np.inf, -np.inf]
        yield feeds


@pytest.mark.parametrize("model", EXAMPLES)
def test_example_holds_for_empty_tensors_and_infinities(model):
    result = eqfuse.optimize(model, target="nodes", emit="flat", verify=False).model
    compared = 0
    for feeds in awkward_feeds(model):
        try:
            expected = run(model, feeds)
        except (Fail, InvalidArgument, RuntimeException):
            continue
        for ours, theirs in zip(run(result, feeds), expected, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5, strict=True)
        compared += 1
    assert compared


def test_a_residual_network_loses_its_channels_last_wrapping():
    body = f"""
        c = {SAME} (x, w)  a = {LAST} (c)  b = Add(a, bias)  r = Relu(b)
        back = {FIRST} (r)  d = {SAME} (back, w)  e = {LAST} (d)  s = Add(e, r)  t = Relu(s)
        y = ReduceMean <keepdims = 0> (t, image)
    """
    result = simplify(snippet("float[N,3,4,5] x", body, w=(3, 3, 3, 3), bias=(3,), image=[1, 2]))
    assert set(operators(result.model)) <= {"Conv", "Relu", "Add", "ReduceMean"}


def test_no_shape_reads_an_intermediate_tensor():
    body = "r = Exp(x)  s = Shape(r)  t = Tanh(r)  y1 = Neg(t)  y2 = ConstantOfShape(s)"
    result = eqfuse.optimize(snippet("float[N,M] x", body), target="traffic", emit="flat")
    assert [list(node.input) for node in result.model.graph.node if node.op_type == "Shape"] == [["x"]]


def test_a_written_out_padding_mask_is_one_where():
    body = """
        e = Expand(mask, wide)  f = Cast <to = 1> (e)  inverted = Sub(one, f)  hidden = Cast <to = 9> (inverted)
        bias = Where(hidden, lowest, inverted)  y = Add(x, bias)
    """
    model = snippet("float[N,2,5,5] x, bool[N,1,1,5] mask", body, wide=[1, 1, 5, 1], one=1.0, lowest=-1e9)
    assert operators(simplify(model).model) == {"Where": 1, "Add": 1}


@pytest.mark.parametrize("operand", ["x", "same"])
def test_commuted_operands_are_one_subexpression(operand):
    body = f"same = Identity(x)  a = Mul(x, z)  b = Mul(z, {operand})  y1 = Exp(a)  y2 = Tanh(b)"
    assert operators(simplify(snippet("float[4] x, float[4] z", body)).model) == {"Mul": 1, "Exp": 1, "Tanh": 1}


def test_operands_that_do_not_commute_stay_apart():
    model = snippet("float[4] x, float[4] z", "y1 = Sub(x, z)  y2 = Sub(z, x)")
    assert operators(simplify(model).model) == {"Sub": 2}


def test_views_that_lead_back_to_their_source_end():
    body = "a = Reshape(x, p)  b = Reshape(a, q)  c = Reshape(b, r)  y1 = Exp(c)  y2 = Tanh(b)"
    result = simplify(snippet("float[2,6] x", body, p=[3, 4], q=[12], r=[2, 6]))
    assert operators(result.model) == {"Reshape": 1, "Exp": 1, "Tanh": 1}
    assert not result.report["limits_hit"]


def test_slices_of_slices_do_not_make_a_split_of_too_many_parts():
    """GPT-NeoX cuts Q, K and V from one tensor, and then the halves that it rotates from Q and K."""
    thirds = [(0, 2), (2, 4), (4, 8)]
    cuts = [("q", "x", 0, 8), ("k", "x", 8, 16), ("y0", "x", 16, 24)]
    cuts += [(f"y{3 * i + j + 1}", name, *ends) for i, name in enumerate("qk") for j, ends in enumerate(thirds)]
    body = "  ".join(f"{name} = Slice({source}, b{start}, b{stop}, b1)" for name, source, start, stop in cuts)
    model = snippet("float[N,24] x", body, **{f"b{i}": [i] for i in range(25)})
    report = simplify(model, target="Ascend310P3").report
    assert (report["status"], report["limits_hit"]) == ("optimal", [])
