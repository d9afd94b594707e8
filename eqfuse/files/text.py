"""ONNX's text syntax (.onnxtxt)."""

import itertools
import re
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from eqfuse.egraph.errors import InputError
from eqfuse.files.structure import MAX_NESTING, too_deep
from eqfuse.files.traversal import bodies, tensor_messages

_STRING_OR_COMMENT = re.compile(r'"(?:[^"\\]|\\.)*"|#.*')
_BRACKETS = {"{": 1, "(": 1, "}": -1, ")": -1}
_PARSE_ERRORS = (onnx.parser.ParseError, ValueError, RuntimeError, IndexError)


def is_text(path: Path) -> bool:
    return path.suffix.lower() in (".onnxtxt", ".onnxtext")


def parse_text(data: bytes, source: str) -> onnx.ModelProto:
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{source} is not text; if it is a binary model, name it .onnx.") from None
    # onnx's parser recurses on the C stack. A level of nesting opens two brackets at most.
    brackets = re.findall(r"[{}()]", _STRING_OR_COMMENT.sub("", text))
    if max(itertools.accumulate(map(_BRACKETS.__getitem__, brackets)), default=0) > 2 * MAX_NESTING + 8:
        raise too_deep(source)
    try:
        return onnx.parser.parse_model(text)
    except DecodeError:
        raise too_deep(source) from None
    except _PARSE_ERRORS as error:
        raise InputError(f"{source} is not valid ONNX text ({_describe(error)}); correct it there.") from error


def _describe(error: Exception) -> str:
    detail = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else str(error)
    position = re.search(r"line: (\d+) column: (\d+)", detail)
    cause = detail.strip().rpartition("\n")[2].rstrip(".")[:200]
    return f"line {position[1]}, column {position[2]}: {cause}" if position else cause


def print_text(model: onnx.ModelProto, destination: str) -> str:
    """Consume `model`. onnx's printer silently drops what it cannot spell, so the text is read back and compared."""
    for body in bodies(model):
        for tensor in tensor_messages(body):
            _spell_out(tensor)
    text = onnx.printer.to_text(model) + "\n"
    try:
        is_faithful = _meaning(onnx.parser.parse_model(text)) == _meaning(model)
    except _PARSE_ERRORS:
        is_faithful = False
    if not is_faithful:
        raise InputError(
            f"Cannot write {destination} because ONNX text cannot hold this model exactly; write an .onnx file."
        )
    return text


def _spell_out(tensor: onnx.TensorProto) -> None:
    """Move raw data to the typed field, since the printer knows the raw form of only a few types."""
    if not tensor.HasField("raw_data"):
        return
    field = onnx.helper.tensor_dtype_to_field(tensor.data_type)
    dtype = ir.DataType(tensor.data_type)
    if field == "float_data" or field == "double_data":
        stored = "<f4" if field == "float_data" else "<f8"
    elif dtype.bitwidth >= 8 and dtype.is_integer():
        stored = dtype.numpy().str
    else:  # Bit patterns, of one element or of several packed in a byte.
        stored = f"<u{max(dtype.bitwidth // 8, 1)}"
    getattr(tensor, field).extend(np.frombuffer(tensor.raw_data, stored).tolist())
    tensor.ClearField("raw_data")


def _meaning(model: onnx.ModelProto) -> list[object]:
    """What decides a model's results, in a form that can be compared."""
    meaning: list[object] = [[(opset.domain, opset.version) for opset in model.opset_import]]
    for body in bodies(model):
        if isinstance(body, onnx.GraphProto):
            meaning += [(value.name, value.type) for value in (*body.input, *body.output)]
            meaning += [sorted(tensor.name for tensor in body.initializer), len(body.sparse_initializer)]
        meaning += [_values(tensor) for tensor in tensor_messages(body)]
        for node in body.node:
            meaning.append((node.domain, node.op_type, node.overload, list(node.input), list(node.output)))
            meaning += [_attribute(attribute) for attribute in node.attribute]
    return meaning


def _values(tensor: onnx.TensorProto) -> object:
    values = getattr(tensor, onnx.helper.tensor_dtype_to_field(tensor.data_type))
    return tensor.data_type, list(tensor.dims), repr(list(values))  # repr tells -0.0 from 0.0, and NaN equals NaN.


def _attribute(attribute: onnx.AttributeProto) -> object:
    numbers = repr([attribute.f, attribute.i, *attribute.floats, *attribute.ints])
    tensors = [_values(tensor) for tensor in attribute.tensors]
    return attribute.name, attribute.type, attribute.ref_attr_name, numbers, attribute.s, [*attribute.strings], tensors
