"""A profile's tensors: their types, and the shapes behind their device formats."""

import math
import re
from dataclasses import dataclass

from onnx_ir import DataType

_TYPES = {
    **{dtype.name: dtype for dtype in DataType if dtype is not DataType.UNDEFINED},
    "BF16": DataType.BFLOAT16,
    "FLOAT32": DataType.FLOAT,
    "FLOAT64": DataType.DOUBLE,
}
_LARGEST = 2**48  # elements


class UnpricedError(Exception):
    """A row that cannot be priced. Rows are counted by this message, so it holds no figures of one row."""


@dataclass(frozen=True, slots=True)
class Tensor:
    shape: tuple[int, ...]  # as it lies in memory
    dtype: DataType
    format: str

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def logical(self) -> tuple[int, ...]:
        """Its shape as an ONNX operator would see it, with the format's padding."""
        match self.format, self.shape:
            case "FRACTAL_NZ", (*batch, across, down, rows, columns):
                return (*batch, down * rows, across * columns)
            case "NC1HWC0", (images, blocks, height, width, lanes):
                return images, blocks * lanes, height, width
            case "NHWC", (images, height, width, channels):
                return images, channels, height, width
            case "HWCN", (height, width, inputs, outputs):
                return outputs, inputs, height, width
        return self.shape


def parse_tensors(shapes: str | None, dtypes: str | None, formats: str | None) -> list[Tensor]:
    """The tensors of one side of a row, without the optional ones that were left out."""
    if shapes is None or not dtypes:
        raise UnpricedError("no shapes were recorded")
    names = [name.removeprefix("DT_") for name in dtypes.split(";")]
    lists = shapes.split(";")
    layouts = [name.removeprefix("FORMAT_") for name in formats.split(";")] if formats else ["ND"] * len(names)
    if not len(lists) == len(names) == len(layouts):
        raise UnpricedError("shapes, types and formats differ in number")
    tensors = []
    for sizes, name, layout in zip(lists, names, layouts, strict=True):
        if name in ("", "UNDEFINED", "NULL"):
            continue
        if name not in _TYPES:
            raise UnpricedError(f"unknown type {name}")
        tensors.append(Tensor(_shape(sizes.strip("[]")), _TYPES[name], layout.partition(":")[0]))
    return tensors


def _shape(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"(\d{1,15}(,\d{1,15})*)?", text):
        raise UnpricedError("a shape is dynamic or unreadable")
    shape = tuple(int(size) for size in text.split(",") if size)
    if not 0 < math.prod(shape) <= _LARGEST:
        raise UnpricedError("a tensor is empty or impossibly large")
    return shape
