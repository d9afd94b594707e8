"""Map types (what scikit-learn's classifiers return), which onnx-ir cannot hold. They travel as opaque types."""

from collections.abc import Iterator

import onnx

from eqfuse.files.traversal import Body

_DOMAIN = "eqfuse.map"


def hide_maps(body: Body) -> None:
    for type_ in _element_types(body):
        if type_.HasField("map_type"):
            spelling = type_.map_type.SerializeToString().hex()
            type_.opaque_type.domain, type_.opaque_type.name = _DOMAIN, spelling


def restore_maps(body: Body) -> None:
    for type_ in _element_types(body):
        if type_.HasField("opaque_type") and type_.opaque_type.domain == _DOMAIN:
            type_.map_type.ParseFromString(bytes.fromhex(type_.opaque_type.name))


def _element_types(body: Body) -> Iterator[onnx.TypeProto]:
    interface = [*body.input, *body.output] if isinstance(body, onnx.GraphProto) else []
    for value in [*interface, *body.value_info]:
        type_ = value.type
        while (kind := type_.WhichOneof("value")) in ("sequence_type", "optional_type"):
            type_ = getattr(type_, kind).elem_type
        yield type_
