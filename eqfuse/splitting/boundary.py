"""The types of the tensors that pass from one level to another, which a model has to declare."""

import warnings
from collections.abc import Collection

import onnx
import onnx_ir as ir

from eqfuse.egraph import dims
from eqfuse.egraph.errors import EqfuseWarning, InputError
from eqfuse.egraph.lifting import dynamic_dims, lift
from eqfuse.egraph.terms import Type
from eqfuse.files import load_model, to_proto
from eqfuse.files.maps import hide_maps
from eqfuse.files.skeleton import skeleton_of
from eqfuse.preparing.inlining import inline_functions


def boundary_types(model: ir.Model, names: Collection[str], source: str) -> dict[str, ir.Value]:
    """A typed value for each name. Sizes are inferred: a stale one in the file would make a level refuse its input."""
    inferred = _inferred(model)
    values = {name: inferred.get(name) or ir.Value(name=name) for name in names}
    for ask in (_inferred_by_onnx, _inferred_by_runtime):
        vague = [name for name, value in values.items() if _is_vague(value)]
        for name, other in (ask(model, vague) if vague else {}).items():
            values[name].type = values[name].type or other.type
            values[name].shape = None if other.shape is None else ir.Shape([None] * len(other.shape))
    for name, value in values.items():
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


def _value_of(info: onnx.ValueInfoProto) -> ir.Value:
    holder = onnx.GraphProto(value_info=[info])
    hide_maps(holder)
    return ir.serde.deserialize_value_info_proto(holder.value_info[0], None)


def _inferred(model: ir.Model) -> dict[str, ir.Value]:
    if model.functions:
        model = load_model(model)
        inline_functions(model)
    sizes = dynamic_dims(model)
    declared = {str(size) for value in model.graph.inputs for size in value.shape or ()}
    spellings: dict[dims.Dim, str] = {dims.named(name, size): name for name, size in sizes.items() if name in declared}

    def typed(name: str, found: Type) -> ir.Value:
        if found.container is not None:
            return _value_of(onnx.helper.make_value_info(name, found.container))
        value = ir.Value(name=name, type=None if found.dtype == ir.DataType.UNDEFINED else ir.TensorType(found.dtype))
        if found.shape is not None:
            value.shape = ir.Shape([size if isinstance(size, int) else spellings.get(size) for size in found.shape])
        return value

    written = lift(model, sizes).graph.written
    return {name: typed(name, value.type) for node in written.nodes for value in node.outputs for name in value.names}


def _inferred_by_onnx(model: ir.Model, names: Collection[str]) -> dict[str, ir.Value]:
    try:
        graph = onnx.shape_inference.infer_shapes(skeleton_of(model).message, data_prop=True).graph
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return {}
    found = (info for info in (*graph.value_info, *graph.output) if info.name in names)
    return {info.name: _value_of(info) for info in found}


def _inferred_by_runtime(model: ir.Model, names: Collection[str]) -> dict[str, ir.Value]:
    """onnxruntime knows its own operators, such as those of `com.microsoft`."""
    import onnxruntime

    probe = to_proto(model)
    added = set(names) - {output.name for output in probe.graph.output}
    probe.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, added))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        session = onnxruntime.InferenceSession(probe.SerializeToString(), options, providers=["CPUExecutionProvider"])
    except Exception:  # onnxruntime's errors share no narrower base
        return {}
    dtypes = {f"tensor({dtype.name.lower()})": dtype for dtype in ir.DataType}
    # It reports an unknown rank as it does a scalar, so neither is believed.
    return {
        found.name: ir.val(found.name, dtypes[found.type], found.shape or None)
        for found in session.get_outputs()
        if found.name in names and found.type in dtypes
    }
