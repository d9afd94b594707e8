"""The process in which onnxruntime runs. It is started as a script, and answers pickled requests until EOF."""

import ctypes
import os
import pickle
import signal
import sys
import threading
from typing import Any

import numpy as np
import onnxruntime as ort  # type: ignore[import-untyped, unused-ignore]

_FATAL_ONLY = 4
_TYPES_THAT_NUMPY_LACKS = ("bfloat16", "float8", "float4", "int4", "int2")


class Server:
    """Holds one session at a time."""

    def __init__(self) -> None:
        self._session: Any = None

    def load(self, source: bytes | str, seed: int, threads: int) -> None:
        self.unload()
        ort.set_seed(seed)
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = _FATAL_ONLY
        options.intra_op_num_threads = threads
        options.enable_cpu_mem_arena = False
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self._session = ort.InferenceSession(source, options, providers=["CPUExecutionProvider"])
        self._session.disable_fallback()

    def unload(self) -> None:
        self._session = None

    def run(self, feed: dict[str, Any], seconds: float) -> dict[str, Any]:
        options = ort.RunOptions()
        timer = threading.Timer(seconds, setattr, (options, "terminate", True))
        timer.start()
        try:
            return self._fetch(feed, options)
        except Exception:
            if options.terminate:
                raise TimeoutError(f"it was still running after {seconds:.0f} s") from None
            raise
        finally:
            timer.cancel()

    def _fetch(self, feed: dict[str, Any], options: Any) -> dict[str, Any]:
        feed = {name: _as_ort_value(value) if _is_exotic(value) else value for name, value in feed.items()}
        types = {output.name: output.type for output in self._session.get_outputs()}
        exotic = [name for name in types if any(word in types[name] for word in _TYPES_THAT_NUMPY_LACKS)]
        plain = [name for name in types if name not in exotic]
        results: dict[str, Any] = {}
        if plain:
            results.update(zip(plain, self._session.run(plain, feed, options), strict=True))
        if exotic:
            wrapped = {name: _as_ort_value(value) for name, value in feed.items() if value is not None}
            values = self._session.run_with_ort_values(exotic, wrapped, options)
            results.update(zip(exotic, map(_as_array, values), strict=True))
        return {name: results[name] for name in types}


def _is_exotic(value: object) -> bool:
    return isinstance(value, np.ndarray) and any(word in value.dtype.name for word in _TYPES_THAT_NUMPY_LACKS)


def _as_ort_value(value: Any) -> Any:
    if isinstance(value, ort.OrtValue):
        return value
    if not _is_exotic(value):
        return ort.OrtValue.ortvalue_from_numpy(value)
    from onnx import numpy_helper

    tensor = numpy_helper.from_array(value)  # Packs the types that are narrower than a byte.
    wrapped = ort.OrtValue.ortvalue_from_shape_and_type(list(value.shape), tensor.data_type)
    ctypes.memmove(wrapped.data_ptr(), tensor.raw_data, wrapped.tensor_size_in_bytes())
    return wrapped


def _as_array(value: Any) -> Any:
    from onnx import TensorProto, numpy_helper

    data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return numpy_helper.to_array(TensorProto(data_type=value.element_type(), dims=value.shape(), raw_data=data))


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which then kills this process.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever onnxruntime prints must stay out of the replies.
    server = Server()
    while sys.stdin.buffer.peek(1):  # type: ignore[attr-defined, union-attr, unused-ignore]
        method, arguments = pickle.load(sys.stdin.buffer)
        try:
            reply = ("done", getattr(server, method)(*arguments))
        except Exception as error:
            reply = ("timeout" if isinstance(error, TimeoutError) else "failed", str(error) or repr(error))
        pickle.dump(reply, replies, pickle.HIGHEST_PROTOCOL)
        replies.flush()
        del arguments, reply


if __name__ == "__main__":
    serve()
