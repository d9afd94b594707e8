"""The constants of a QDQ model: their values, and the integers that a layer's weights and bias stand for."""

import numpy as np
import onnx
import onnx_ir as ir

from eqfuse.egraph.constants import Array
from eqfuse.egraph.normal_form import NEWEST

QUANTISE, DEQUANTISE = "QuantizeLinear", "DequantizeLinear"
_ON_CONSTANTS = (QUANTISE, DEQUANTISE, "Identity", "Cast", "Transpose", "ConstantOfShape")  # as exporters leave them


def made_by(value: ir.Value | None, op_type: str) -> ir.Node | None:
    node = None if value is None else value.producer()
    return node if node is not None and node.op_type == op_type and node.domain in ("", "com.microsoft") else None


def array_of(value: ir.Value | None) -> Array | None:
    """The elements of a constant, which may be quantised or dequantised on its way."""
    if value is None or value.is_graph_input():
        return None
    if (tensor := ir.convenience.get_const_tensor(value)) is not None:
        return tensor.numpy()
    node = next(filter(None, (made_by(value, op_type) for op_type in _ON_CONSTANTS)), None)
    if node is None:
        return None
    feeds = {}
    for operand in filter(None, node.inputs):
        if (array := array_of(operand)) is None:
            return None
        feeds[operand.name or ""] = array
    return _evaluate(node, feeds)


def _evaluate(node: ir.Node, feeds: dict[str, Array]) -> Array:
    from onnx.reference import ReferenceEvaluator

    proto: onnx.NodeProto = ir.serde.serialize_node(node)
    proto.domain = ""
    [result] = ReferenceEvaluator(proto, opsets={"": NEWEST}).run(None, feeds)
    return np.asarray(result)


def integer_weights(layer: ir.Node) -> tuple[Array, Array] | None:
    """A layer's weights in int8, and the scale of each output channel. None if they have no such form."""
    attributes, turned = layer.attributes, made_by(layer.inputs[1], "Transpose")
    source = made_by(turned.inputs[0] if turned else layer.inputs[1], DEQUANTISE)
    if source is None or source.attributes.get_int("block_size"):
        return None
    if (attributes.get_float("alpha", 1), attributes.get_float("beta", 1), attributes.get_int("transA", 0)) != (
        1,
        1,
        0,
    ):
        return None
    stored, steps = map(array_of, source.inputs[:2])
    zeros = array_of(source.inputs[2]) if len(source.inputs) > 2 and source.inputs[2] else np.array(0)
    if stored is None or steps is None or zeros is None or not ir.DataType.from_numpy(stored.dtype).is_integer():
        return None
    along = [1] * stored.ndim
    if steps.size > 1:
        along[source.attributes.get_int("axis", 1)] = -1
    integers, steps = stored.astype(np.int32) - zeros.astype(np.int32).reshape(along), steps.reshape(along)
    if turned:
        order = turned.attributes.get_ints("perm")
        integers, steps = integers.transpose(order), steps.transpose(order)
    axis = 0 if layer.op_type == "Conv" or attributes.get_int("transB") else 1
    if layer.op_type == "MatMul" and integers.ndim != 2:
        return None
    if layer.op_type == "ConvTranspose" and attributes.get_int("group", 1) != 1:
        return None
    if steps.size != steps.shape[axis] or not integers.size or integers.min() < -128 or integers.max() > 127:
        return None
    return integers.astype(np.int8), np.broadcast_to(steps.ravel(), integers.shape[axis]).astype(np.float32)


def whole_multiples(bias: Array, scales: Array) -> Array | None:
    """`bias` in int32 units of `scales`, if it is that but for the rounding of floats."""
    if bias.shape != scales.shape or not scales.all():
        return None
    units = bias.astype(np.float64) / scales
    whole = np.rint(units)
    fits = np.allclose(units, whole, rtol=4 * np.finfo(bias.dtype).eps, atol=0) and np.abs(whole).max() < 2**31
    return whole.astype(np.int32) if fits else None
