"""Graphs made to measure scale: a Llama of any depth, a long chain, and a graph built to explode."""

import random
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

HIDDEN, HEADS, KV_HEADS, HEAD, INNER, VOCABULARY = 512, 8, 2, 64, 1376, 8000


class _Graph:
    def __init__(self, data_file: str = "") -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[onnx.TensorProto] = []
        self.data_file, self.data_bytes = data_file, 0

    def op(self, name: str, *inputs: str, **attrs: object) -> str:
        self.nodes.append(helper.make_node(name, inputs, [f"t{len(self.nodes)}"], **attrs))
        return self.nodes[-1].output[0]

    def constant(self, values: object, dtype: type = np.float32) -> str:
        self.weights.append(numpy_helper.from_array(np.array(values, dtype), f"c{len(self.weights)}"))
        return self.weights[-1].name

    def integers(self, *values: int) -> str:
        return self.constant(values, np.int64)

    def matrix(self, rows: int, columns: int) -> str:
        weight = TensorProto(name=f"w{len(self.weights)}", dims=[rows, columns], data_type=TensorProto.FLOAT)
        weight.data_location = TensorProto.EXTERNAL
        for key, value in {"location": self.data_file, "offset": self.data_bytes, "length": 4 * rows * columns}.items():
            weight.external_data.add(key=key, value=str(value))
        self.data_bytes += 4 * rows * columns
        self.weights.append(weight)
        return weight.name

    def save(self, path: Path, inputs: list[onnx.ValueInfoProto], outputs: list[onnx.ValueInfoProto]) -> Path:
        graph = helper.make_graph(self.nodes, path.stem, inputs, outputs, self.weights)
        onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
        if self.data_bytes:
            with path.with_name(self.data_file).open("wb") as data:
                data.truncate(self.data_bytes)  # zeros, which take no room on disk
        return path


def _floats(name: str, *shape: int | str) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)


def llama(path: Path, layers: int) -> Path:
    """The corpus Llama's layer, as PyTorch writes it, `layers` times over. Its weights are external."""
    g = _Graph(f"{path.name}.data")
    rng = np.random.default_rng(0)

    def norm(x: str) -> str:
        mean = g.op("ReduceMean", g.op("Pow", x, g.constant(2)), axes=[-1])
        inverse = g.op("Div", g.constant(1), g.op("Sqrt", g.op("Add", mean, g.constant(1e-6))))
        return g.op("Mul", g.constant(rng.uniform(0.8, 1.2, HIDDEN)), g.op("Mul", x, inverse))

    def heads(x: str, count: int) -> str:
        shape = g.op("Concat", g.op("Shape", x, end=2), g.integers(count, HEAD), axis=0)
        projected = g.op("Reshape", g.op("MatMul", x, g.matrix(HIDDEN, count * HEAD)), shape)
        return g.op("Transpose", projected, perm=[0, 2, 1, 3])

    def rotate(x: str) -> str:
        low, high = (g.op("Slice", x, g.integers(i), g.integers(i + HEAD // 2), g.integers(3)) for i in (0, HEAD // 2))
        turned = g.op("Concat", g.op("Neg", high), low, axis=3)
        return g.op("Add", g.op("Mul", x, "cos"), g.op("Mul", turned, "sin"))

    def repeat(x: str) -> str:
        copies = g.op("Expand", g.op("Unsqueeze", x, g.integers(2)), g.integers(1, 1, HEADS // KV_HEADS, 1, 1))
        shape = g.op("Concat", g.op("Shape", x, end=1), g.integers(HEADS), g.op("Shape", x, start=2), axis=0)
        return g.op("Reshape", copies, shape)

    x = g.op("Gather", g.matrix(VOCABULARY, HIDDEN), "input_ids")
    for _ in range(layers):
        h = norm(x)
        q, k, v = rotate(heads(h, HEADS)), repeat(rotate(heads(h, KV_HEADS))), repeat(heads(h, KV_HEADS))
        scores = g.op("Mul", g.op("MatMul", q, g.op("Transpose", k, perm=[0, 1, 3, 2])), g.constant(HEAD**-0.5))
        mixed = g.op("MatMul", g.op("Softmax", g.op("Add", scores, "mask")), v)
        joined = g.op("Reshape", g.op("Transpose", mixed, perm=[0, 2, 1, 3]), g.op("Shape", x))
        x = g.op("Add", x, g.op("MatMul", joined, g.matrix(HIDDEN, HIDDEN)))
        h = norm(x)
        gate, up = (g.op("MatMul", h, g.matrix(HIDDEN, INNER)) for _ in range(2))
        gated = g.op("Mul", g.op("Mul", gate, g.op("Sigmoid", gate)), up)
        x = g.op("Add", x, g.op("MatMul", gated, g.matrix(INNER, HIDDEN)))
    logits = g.op("MatMul", norm(x), g.matrix(HIDDEN, VOCABULARY))
    inputs = [
        helper.make_tensor_value_info("input_ids", TensorProto.INT64, ["batch", "seq"]),
        _floats("mask", "batch", 1, "seq", "seq"),
        *(_floats(table, 1, 1, "seq", HEAD) for table in ("cos", "sin")),
    ]
    return g.save(path, inputs, [_floats(logits, "batch", "seq", VOCABULARY)])


def chain(path: Path, length: int) -> Path:
    g, x = _Graph(), "x"
    for i in range(length):
        x = g.op(["Tanh", "Neg", "Sin"][i % 3], x)
    return g.save(path, [_floats("x", 64, 64)], [_floats(x, 64, 64)])


def tangle(path: Path, size: int, width: int = 50) -> Path:
    """Elementwise operators that each read two of the `width` before them: more regions than can be listed."""
    g, rng, values = _Graph(), random.Random(0), ["x", "z"]
    for _ in range(size):
        name = rng.choice(["Add", "Sub", "Mul", "Max", "Tanh"])
        values.append(g.op(name, *rng.sample(values[-width:], 1 if name == "Tanh" else 2)))
    read = {name for node in g.nodes for name in node.input}
    outputs = [_floats(name, 64, 64) for name in values[2:] if name not in read]
    return g.save(path, [_floats(name, 64, 64) for name in "xz"], outputs)
