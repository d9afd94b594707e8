"""Building operators that are not in the table. Their nodes are opaque, and are written out as they were given."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from eqfuse.egraph import constants, foreign
from eqfuse.egraph.building import node_of
from eqfuse.egraph.normal_form import NEWEST, schema
from eqfuse.egraph.terms import UNKNOWN, Node, Op, Type, Value

_WANTED = "outputs wanted"  # as lifting records it, so that a built node and the model's equal one are one


def build_foreign(
    name: str, domain: str, inputs: Sequence[Value], attrs: Mapping[str, Any], results: Sequence[Type] | int
) -> Node:
    """The node `domain.name(*inputs, **attrs)`. Given a number of `results`, onnx infers their types."""
    frozen = {key: _frozen(value) for key, value in attrs.items() if value is not None}
    count = results if isinstance(results, int) else len(results)
    op = Op(name, {**frozen, _WANTED: (True,) * count}, count, domain=domain, opaque=True)
    if isinstance(results, int):
        outputs = [ir.Value(name=f"out{i}") for i in range(count)]
        results = foreign.infer_types(
            ir.Node(domain, name, [], attributes_of(op), outputs=outputs), inputs, {"": NEWEST}
        )
        if UNKNOWN in results:
            raise ValueError(f"onnx cannot infer what {name} gives here, so pass like=, a value of that type and shape")
    return node_of(op, tuple(inputs), results)


def attributes_of(op: Op) -> list[ir.Attr]:
    values = {k: v.as_tensor() if isinstance(v, constants.Constant) else v for k, v in op.attrs.items() if k != _WANTED}
    return [ir.convenience.convert_attribute(key, value) for key, value in values.items()]


def is_writable(node: Node, opset: int) -> bool:
    """Whether an opset has this operator with these attributes. Other domains are taken on trust."""
    if node.op.domain:
        return True
    found = schema(node.name, opset)
    if found is None or found.deprecated or not found.min_input <= len(node.inputs) <= found.max_input:
        return False
    return node.op.attrs.keys() - {_WANTED} <= found.attributes.keys()


def _frozen(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return constants.from_array(value)
    return tuple(value) if isinstance(value, list) else int(value) if isinstance(value, bool) else value
