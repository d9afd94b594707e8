"""The types of the tensors that pass from one level to another, which a model has to declare."""

import warnings
from collections.abc import Collection
from functools import cache

import onnx
import onnx_ir as ir

from eqfuse.egraph import dims
from eqfuse.egraph.errors import EqfuseWarning, InputError
from eqfuse.egraph.lifting import dynamic_dims, lift
from eqfuse.egraph.terms import Type
from eqfuse.files import load_model
from eqfuse.files.skeleton import skeleton_of
from eqfuse.inlining import inline_functions


def boundary_types(model: ir.Model, names: Collection[str], source: str) -> dict[str, ir.Value]:
    """A typed value for each name. Sizes are inferred: a stale one in the file would make a level refuse its input."""
    inferred = _inferred(model)
    second_opinion = cache(lambda: _inferred_by_onnx(model))
    values = {}
    for name in names:
        value = values[name] = inferred.get(name) or ir.Value(name=name)
        if _is_vague(value) and (other := second_opinion().get(name)) is not None:
            value.type = value.type or other.type
            value.shape = None if other.shape is None else ir.Shape([None] * len(other.shape))
        if value.type is None:
            raise InputError(
                f"Cannot split {source} at {name!r}, because its type cannot be inferred; "
                "declare it in the model's value_info, or cut elsewhere."
            )
        if _is_vague(value):
            message = (
                f"The rank of {name!r} in {source} is unknown, so the levels run but onnx.checker refuses them; "
                "declare its shape in the model's value_info, or cut elsewhere."
            )
            warnings.warn(message, EqfuseWarning, stacklevel=2)
    return values


def _is_vague(value: ir.Value) -> bool:
    return value.type is None or (isinstance(value.type, ir.TensorType) and value.shape is None)


def _inferred(model: ir.Model) -> dict[str, ir.Value]:
    if model.functions:
        model = load_model(model)
        inline_functions(model)
    sizes = dynamic_dims(model)
    declared = {str(size) for value in model.graph.inputs for size in value.shape or ()}
    spellings: dict[dims.Dim, str] = {dims.named(name, size): name for name, size in sizes.items() if name in declared}

    def typed(name: str, found: Type) -> ir.Value:
        if found.container is not None:
            return ir.serde.deserialize_value_info_proto(onnx.helper.make_value_info(name, found.container), None)
        value = ir.Value(name=name, type=None if found.dtype == ir.DataType.UNDEFINED else ir.TensorType(found.dtype))
        if found.shape is not None:
            value.shape = ir.Shape([size if isinstance(size, int) else spellings.get(size) for size in found.shape])
        return value

    written = lift(model, sizes).graph.written
    return {name: typed(name, value.type) for node in written.nodes for value in node.outputs for name in value.names}


def _inferred_by_onnx(model: ir.Model) -> dict[str, ir.Value]:
    try:
        graph = onnx.shape_inference.infer_shapes(skeleton_of(model).message, data_prop=True).graph
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return {}
    return {info.name: ir.serde.deserialize_value_info_proto(info, None) for info in (*graph.value_info, *graph.output)}
