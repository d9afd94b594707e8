"""A model as onnx-tool loads it: its options, its names for nodes, and a bare graph without its model."""

import warnings
from collections.abc import Mapping
from typing import Any

import onnx
import onnx_ir as ir

from eqfuse.egraph.errors import EqfuseWarning, InputError, unknown_name
from eqfuse.files import load_model
from eqfuse.files.traversal import bodies
from eqfuse.preparing.inlining import name_nodes
from eqfuse.settings import ModelSource

ASSUMED_OPSET = 21
_UNSUPPORTED = ("if_fixed_branch", "fixed_topk")
_OPTIONS = ("constant_folding", "node_rename", "remove_dangling", "verbose", *_UNSUPPORTED)


def load(source: ModelSource | onnx.GraphProto, options: Mapping[str, Any]) -> ir.Model:
    _check(options)
    model = load_model(_wrapped(source) if isinstance(source, onnx.GraphProto) else source)
    for place, node in enumerate(model.graph):
        if options.get("node_rename") or not node.name:
            node.name = f"{node.op_type}_{place}"
    name_nodes(model)
    return model


def adopt_header(model: ir.Model, owner: onnx.ModelProto | None) -> None:
    """Give a model that was made of a bare graph the versions and functions of the model that the graph came from."""
    if owner is None:
        message = f"A bare graph has no opset, so {ASSUMED_OPSET} is assumed; pass its model as `rawmodel`."
        warnings.warn(message, EqfuseWarning, stacklevel=3)
        return
    versions = {"" if opset.domain == "ai.onnx" else opset.domain: opset.version for opset in owner.opset_import}
    for function in model.functions.values():
        function.opset_imports.update({d: versions[d] for d in function.opset_imports if d in versions})
    model.opset_imports.update(versions)
    model.ir_version = owner.ir_version
    for function in map(ir.serde.deserialize_function, owner.functions):
        if model.functions.setdefault(function.identifier(), function) is not function:
            raise InputError(f"`rawmodel` already has a function {function.name}; load it whole, with `loadmodel`.")


def _check(options: Mapping[str, Any]) -> None:
    for name, value in options.items():
        if name not in _OPTIONS:
            raise unknown_name("option", name, _OPTIONS, "correct `mcfg`")
        if value and name in _UNSUPPORTED:
            raise InputError(f"The option {name!r} changes what a model computes and is not supported; leave it out.")
    if options.get("constant_folding"):
        message = "The option 'constant_folding' is ignored; `eqfuse optimize --target nodes --emit flat` folds."
        warnings.warn(message, EqfuseWarning, stacklevel=4)


def _wrapped(graph: onnx.GraphProto) -> onnx.ModelProto:
    model = onnx.helper.make_model(graph, ir_version=10, opset_imports=[onnx.helper.make_opsetid("", ASSUMED_OPSET)])
    domains = {node.domain for body in bodies(model) for node in body.node} - {"", "ai.onnx"}
    model.opset_import.extend(onnx.helper.make_opsetid(domain, 1) for domain in sorted(domains))
    return model
