"""The inputs that the user supplies, checked against the model."""

import os
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from eqfuse.egraph.errors import InputError, unknown_name
from eqfuse.verification.interface import open_inputs
from eqfuse.verification.runtime import Tensors

Inputs = Mapping[str, Any] | str | os.PathLike[str]


def given_feed(model: ir.Model, inputs: Inputs | None, input_shapes: Mapping[str, Sequence[int]]) -> Tensors:
    """The user's arrays in the types that the model takes. Raises InputError for any that do not fit."""
    declared = {value.name or "": value for value in open_inputs(model)}
    known = f"the model's inputs are {', '.join(list(declared)[:10]) or 'none'}"
    for name, shape in input_shapes.items():
        if name not in declared:
            raise unknown_name("input", name, declared, known)
        if not _fits(shape, declared[name].shape):
            raise InputError(f"Input {name!r} cannot have shape {list(shape)}; the model takes {declared[name].shape}.")
    if inputs is None:
        return {}

    source = "the given inputs" if isinstance(inputs, Mapping) else os.fspath(inputs)
    feed: Tensors = {}
    for name, item in (inputs if isinstance(inputs, Mapping) else _read_archive(source)).items():
        if name not in declared:
            raise unknown_name("input", name, declared, f"rename it in {source}, as {known}")
        value, label = declared[name], f"Input {name!r} in {source}"
        if item is None and isinstance(value.type, ir.OptionalType):
            feed[name] = None
        elif is_sequence(value):
            feed[name] = [_converted(element, value.dtype, label) for element in item]
        else:
            feed[name] = _converted(item, value.dtype, label)
            wanted = ir.Shape(input_shapes[name]) if name in input_shapes else value.shape
            if not _fits(feed[name].shape, wanted):
                raise InputError(f"{label} has shape {list(feed[name].shape)}; give it the shape {wanted}.")
    return feed


def is_sequence(value: ir.Value) -> bool:
    kind = value.type.elem_type if isinstance(value.type, ir.OptionalType) else value.type
    return isinstance(kind, ir.SequenceType)


def _read_archive(path: str) -> Tensors:
    remedy = "write one with numpy.savez(path, input_name=array, ...)"
    try:
        with Path(path).open("rb") as file:
            archive = np.load(file, allow_pickle=False)
            arrays = dict(archive) if isinstance(archive, Mapping) else {}
    except OSError as error:
        raise InputError(f"Cannot read {path} ({error.strerror or error}); give the path of an .npz file.") from None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        raise InputError(f"{path} is not an .npz file of plain arrays; {remedy}.") from None
    if not arrays:
        raise InputError(f"{path} holds no named arrays; {remedy}.")
    return arrays


def _fits(shape: Sequence[int], declared: ir.Shape | None) -> bool:
    if declared is None:
        return True
    return len(shape) == len(declared) and all(
        not isinstance(dim, int) or dim < 0 or dim == size for size, dim in zip(shape, declared, strict=True)
    )


def _converted(item: Any, dtype: ir.DataType | None, label: str) -> NDArray[Any]:
    """Floats may be rounded to the model's type; any other conversion must keep every value."""
    try:
        array = np.asarray(item)
    except ValueError:
        raise InputError(f"{label} has rows of different lengths; give it as one array.") from None
    if dtype is None:
        return array
    if dtype == ir.DataType.STRING:
        if array.dtype.kind in "OSU":
            return array.astype(str).astype(object)
    elif array.dtype == dtype.numpy() or np.can_cast(array.dtype, np.float64, "same_kind"):
        with np.errstate(all="ignore"):
            converted = array.astype(dtype.numpy(), order="C")
        if dtype.is_floating_point() or np.array_equal(converted, array):
            return converted
    raise InputError(f"{label} holds {array.dtype.name} values that are not {dtype.name.lower()}; convert them first.")
