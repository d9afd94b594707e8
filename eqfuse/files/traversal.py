"""Finding every graph and tensor of a model, in subgraphs and local functions too."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import onnx
import onnx_ir as ir

Body = onnx.GraphProto | onnx.FunctionProto


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    found = []
    for attribute in node.attribute:
        if attribute.type == onnx.AttributeProto.GRAPH and not attribute.ref_attr_name:
            found.append(attribute.g)
        elif attribute.type == onnx.AttributeProto.GRAPHS:
            found += attribute.graphs
    return found


def bodies(model: onnx.ModelProto) -> list[Body]:
    """The main graph, the local functions, and every graph within them."""
    found: list[Body] = [model.graph, *model.functions]
    for body in found:  # Grows as it is read.
        found += [graph for node in body.node for graph in subgraphs(node)]
    return found


def tensor_messages(body: Body) -> Iterator[onnx.TensorProto]:
    """The dense tensors that `body` itself holds, as initializers or as single attributes."""
    if isinstance(body, onnx.GraphProto):
        yield from body.initializer
    for node in body.node:
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.TENSOR and not attribute.ref_attr_name:
                yield attribute.t


class Slot(NamedTuple):
    """A place in a model that holds a tensor."""

    tensor: ir.TensorProtocol
    put: Callable[[ir.TensorProtocol], None]
    is_weight: bool  # An initializer or a Constant. Runtimes expect other operators' attributes to be inline.


def tensor_slots(model: ir.Model) -> list[Slot]:
    slots = []
    graphs = [model.graph, *(function.graph for function in model.functions.values())]
    for graph in graphs:  # Grows as it is read.
        for value in graph.initializers.values():
            if value.const_value is not None:
                slots.append(Slot(value.const_value, partial(setattr, value, "const_value"), is_weight=True))
        for node in graph:
            for attribute in node.attributes.values():
                if attribute.is_ref():
                    continue
                if attribute.type == ir.AttributeType.TENSOR:
                    put = partial(_put_attribute, node, attribute)
                    slots.append(Slot(attribute.value, put, is_weight=node.op_type == "Constant"))
                elif attribute.type == ir.AttributeType.GRAPH:
                    graphs.append(attribute.value)
                elif attribute.type == ir.AttributeType.GRAPHS:
                    graphs += attribute.value
    return slots


def _put_attribute(node: ir.Node, original: ir.Attr, tensor: ir.TensorProtocol) -> None:
    # Clones of a model share their attributes, so an attribute is replaced and never changed.
    is_original = tensor is original.value
    attribute = original if is_original else ir.AttrTensor(original.name, tensor, doc_string=original.doc_string)
    node.attributes[original.name] = attribute
