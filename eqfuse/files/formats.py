"""Saying what a file is when it is not an ONNX model, and how to get one."""

from pathlib import Path

from eqfuse.egraph.errors import InputError

HEAD_BYTES = 512

_PYTORCH = "a PyTorch or pickle file", "export it with torch.onnx.export"
_TENSORFLOW = "a TensorFlow file", "convert it with tf2onnx"
_KERAS = "a Keras or HDF5 file", "convert it with tf2onnx"
_ARCHIVE = "a compressed archive", "unpack it and pass the .onnx file inside"
_WEIGHTS = "a file of weights without a graph", "pass the .onnx file that refers to it"
_NUMPY = "a NumPy file", "pass the model's .onnx file"
_ONNX_AS_TEXT = "JSON or protobuf text", "save the model as a binary .onnx file"

_BY_SUFFIX = {
    **dict.fromkeys([".pt", ".pth", ".ckpt", ".pkl"], _PYTORCH),
    **dict.fromkeys([".pb", ".pbtxt"], _TENSORFLOW),
    **dict.fromkeys([".data", ".onnx_data"], _WEIGHTS),
    **dict.fromkeys([".json", ".textproto"], _ONNX_AS_TEXT),
    **dict.fromkeys([".caffemodel", ".prototxt"], ("a Caffe model", "convert it to ONNX")),
    ".keras": _KERAS,
    ".npz": _NUMPY,
    ".zip": _ARCHIVE,
    ".tar": _ARCHIVE,
}
_BY_SIGNATURE = {
    (0, b"\x80\x02"): _PYTORCH,
    (0, b"\x80\x03"): _PYTORCH,
    (0, b"\x80\x04"): _PYTORCH,
    (0, b"\x80\x05"): _PYTORCH,
    (0, b"\x89HDF"): _KERAS,
    (0, b"\x93NUMPY"): _NUMPY,
    (0, b"\x1f\x8b"): _ARCHIVE,
    (0, b"GGUF"): ("a GGUF file", "export the original model to ONNX"),
    (0, b"IMOD"): ("a compiled Ascend model", "pass the ONNX model that it was compiled from"),
    (4, b"TFL3"): ("a TensorFlow Lite file", "convert it with tf2onnx"),
    (4, b"ORTM"): ("an onnxruntime .ort file", "pass the ONNX model that it was converted from"),
    (8, b'{"'): ("a safetensors file of weights without a graph", "export the model to ONNX"),
}


def is_lfs_pointer(head: bytes) -> bool:
    return head.startswith(b"version https://git-lfs")


def not_a_model(path: Path, head: bytes) -> InputError:
    """The error for a file that did not parse as a model, given its first bytes."""
    if not head:
        return InputError(f"{path} is empty; export or download the model again.")
    if known := _recognise(head, path.suffix.lower()):
        what, remedy = known
        return InputError(f"{path} looks like {what}, not an ONNX model; {remedy}.")
    if head.startswith(b"\x08"):  # The tag of ir_version, a model's first field.
        return InputError(f"{path} is a truncated or corrupt ONNX model; export or download it again.")
    return InputError(f"{path} is not an ONNX model; pass a binary .onnx file, or ONNX text named .onnxtxt.")


def _recognise(head: bytes, suffix: str) -> tuple[str, str] | None:
    if is_lfs_pointer(head):
        return "a Git LFS pointer", "run `git lfs pull` to fetch the real file"
    if head.lstrip().lower().startswith((b"<!doctype", b"<html")):
        return "a web page", "download the raw file instead"
    if head.startswith(b"PK\x03\x04"):
        return _PYTORCH if b".pkl" in head else _BY_SUFFIX.get(suffix, _ARCHIVE)
    for (offset, signature), known in _BY_SIGNATURE.items():
        if head.startswith(signature, offset):
            return known
    return _BY_SUFFIX.get(suffix)
