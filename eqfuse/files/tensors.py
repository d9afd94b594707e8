"""Tensors that stay on disk, and the streaming of any tensor's bytes.

onnx-ir's ExternalTensor keeps every page that it has touched mapped, and refuses symbolic links. A FileTensor reads
its bytes anew each time and keeps nothing.
"""

import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from eqfuse.egraph.errors import InputError

_CHUNK_BYTES = 1 << 20


class WeightFile:
    """A file as it was when its model was loaded. Reading it after it has changed is an error, never a wrong value."""

    def __init__(self, path: Path, status: os.stat_result) -> None:
        self.path = path.absolute()
        self.status = status
        self._held: int | None = None

    def hold_open(self, file: BinaryIO) -> None:
        """Keep the contents readable even after the output has taken the file's name."""
        self._held = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._held)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        with self._opened() as descriptor:
            while buffer and (count := os.preadv(descriptor, [buffer], offset)):
                buffer, offset = buffer[count:], offset + count
            if buffer or _version(os.fstat(descriptor)) != _version(self.status):
                raise InputError(f"{self.path} changed while its weights were in use; load the model again.")

    @contextmanager
    def _opened(self) -> Iterator[int]:
        try:
            if self._held is not None:
                yield self._held
            else:  # Some models have a file for each tensor: more than a process may hold open.
                with self.path.open("rb", buffering=0) as file:
                    yield file.fileno()
        except OSError as error:
            raise InputError(f"Cannot read weights from {self.path} ({error.strerror}); restore the file.") from error

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy does not own our descriptor."""
        return WeightFile, (self.path, self.status)


def _version(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


class FileTensor(ir.LazyTensor):
    """A tensor whose raw data lies at `offset` in `file`."""

    def __init__(self, file: WeightFile, offset: int, like: ir.TensorProtocol) -> None:
        dtype, shape = like.dtype, ir.Shape(like.shape.numpy(), frozen=True)
        read = partial(_read_tensor, file, offset, like.nbytes, dtype, shape.numpy())
        super().__init__(read, dtype, shape, **labels_of(like))
        self.file = file
        self.offset = offset

    def chunks(self) -> Iterator[memoryview]:
        """The raw data, in one buffer that each step overwrites."""
        buffer = memoryview(bytearray(min(self.nbytes, _CHUNK_BYTES)))
        for start in range(0, self.nbytes, _CHUNK_BYTES):
            chunk = buffer[: self.nbytes - start]
            self.file.read_into(chunk, self.offset + start)
            yield chunk


def _read_tensor(
    file: WeightFile, offset: int, nbytes: int, dtype: ir.DataType, dims: tuple[int, ...]
) -> ir.TensorProtocol:
    raw = np.empty(nbytes, np.uint8)
    file.read_into(raw.data, offset)
    if dtype.bitwidth < 8:
        return ir.serde.deserialize_tensor(onnx.TensorProto(data_type=int(dtype), dims=dims, raw_data=raw.tobytes()))
    return ir.Tensor(raw.view(dtype.numpy()).reshape(dims), dtype)


def labels_of(tensor: ir.TensorProtocol) -> dict[str, Any]:
    """What describes `tensor` beside its type and values, as keywords for another tensor's constructor."""
    return {"name": tensor.name, "doc_string": tensor.doc_string, "metadata_props": dict(tensor.metadata_props)}


def raw_data(tensor: ir.TensorProtocol) -> memoryview:
    """The bytes of `tensor` as ONNX lays them out, without a copy where there is no need for one."""
    if tensor.dtype.bitwidth < 8:
        data = memoryview(tensor.tobytes())
    else:
        array: NDArray[Any] = np.ascontiguousarray(tensor.numpy())
        data = array.reshape(-1).view(np.uint8).data
    if len(data) != tensor.nbytes:
        raise RuntimeError(f"{tensor!r} has {len(data)} bytes, but its type and shape promise {tensor.nbytes}.")
    return data


def write_tensor(tensor: ir.TensorProtocol, file: BinaryIO) -> None:
    if isinstance(tensor, FileTensor):
        file.writelines(tensor.chunks())
    else:
        data = raw_data(tensor)
        # Python notices Ctrl-C only between two writes.
        file.writelines(data[start : start + _CHUNK_BYTES] for start in range(0, len(data), _CHUNK_BYTES))
