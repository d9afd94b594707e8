"""What a caller sees of a model without running it: its inputs, outputs and metadata."""

from collections.abc import Sequence

import onnx_ir as ir

_FIRST_IR_WITH_DEFAULTS = 4


def open_inputs(model: ir.Model) -> list[ir.Value]:
    """The inputs that a caller may feed. IR version 3 lists its constants as inputs too, and those are left out."""
    if model.ir_version >= _FIRST_IR_WITH_DEFAULTS:
        return list(model.graph.inputs)
    return [value for value in model.graph.inputs if not value.is_initializer()]


def interface_difference(original: ir.Model, candidate: ir.Model) -> str | None:
    """A sentence on the first way in which the candidate cannot stand in for the original, if there is one."""
    return (
        _signature_difference("input", open_inputs(original), open_inputs(candidate))
        or _signature_difference("output", original.graph.outputs, candidate.graph.outputs)
        or _default_difference(original, candidate)
        or _metadata_difference(original, candidate)
    )


def _signature_difference(kind: str, expected: Sequence[ir.Value], actual: Sequence[ir.Value]) -> str | None:
    expected_names, actual_names = [value.name for value in expected], [value.name for value in actual]
    if lost := [name for name in expected_names if name not in actual_names]:
        return f"The candidate has no {kind} {lost[0]!r}."
    if gained := [name for name in actual_names if name not in expected_names]:
        return f"The candidate has an {kind} {gained[0]!r} that the original lacks."
    if expected_names != actual_names:
        return f"The candidate's {kind}s come in the order {actual_names} instead of {expected_names}."
    for before, after in zip(expected, actual, strict=True):
        if before.type is not None and after.type is not None and before.type != after.type:
            return f"The candidate's {kind} {after.name!r} has type {after.type} instead of {before.type}."
    return None


def _default_difference(original: ir.Model, candidate: ir.Model) -> str | None:
    for before, after in zip(open_inputs(original), open_inputs(candidate), strict=True):
        if before.is_initializer() and not after.is_initializer():
            return f"The candidate's input {after.name!r} has lost its default value."
    if (unlisted := _unlisted_initializers(candidate)) and not _unlisted_initializers(original):
        return f"The candidate does not list initializer {unlisted[0]!r} as an input, as IR version 3 requires."
    return None


def _unlisted_initializers(model: ir.Model) -> list[str]:
    if model.ir_version >= _FIRST_IR_WITH_DEFAULTS:
        return []
    return [name for name, value in model.graph.initializers.items() if not value.is_graph_input()]


def _metadata_difference(original: ir.Model, candidate: ir.Model) -> str | None:
    for field in ("domain", "model_version", "doc_string"):
        if getattr(original, field) and getattr(original, field) != getattr(candidate, field):
            return f"The candidate does not keep the model's {field}."
    for key, text in original.metadata_props.items():
        if candidate.metadata_props.get(key) != text:
            return f"The candidate does not keep the metadata entry {key!r}."
    return None
