"""A script for onnx-tool with only its imports changed: fuse by pattern, fuse by tensors, and cut a model in three.

Run it with `python examples/onnx_tool_fusion.py`. It works in a temporary folder.
"""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import eqfuse
import eqfuse.onnx_tool as onnx_tool
from eqfuse.onnx_tool.fusion import FusionPattern

NETWORK = """
<ir_version: 10, opset_import: ["": 18]>
network (float[N,4,8,8] x) => (float[N,4,8,8] y) {
    a = Conv <pads = [1,1,1,1]> (x, w)
    b = Relu (a)
    c = Add (b, x)
    d = Conv <pads = [1,1,1,1]> (c, w)
    e = Relu (d)
    y = Add (e, c)
}
"""

SMALL_CONV_THEN_ACTIVATION = [
    {"name": "conv", "op": "Conv", "attrs": [["kernel_shape", "<=", 0, 3]], "inport": [], "outport": [[0, "act", 0]]},
    {"name": "act", "op": ["Relu", "LeakyRelu"], "attrs": [], "inport": [[0, "conv", 0]], "outport": []},
]


def run(path, tensors):
    """A model's outputs by name, on those of `tensors` that it asks for."""
    session = onnxruntime.InferenceSession(path)
    results = session.run(None, {value.name: tensors[value.name] for value in session.get_inputs()})
    return {value.name: result for value, result in zip(session.get_outputs(), results, strict=True)}


def main(folder):
    rng = np.random.default_rng(0)
    network = onnx.parser.parse_model(NETWORK)
    network.graph.initializer.append(onnx.numpy_helper.from_array(rng.random((4, 4, 3, 3), np.float32), "w"))
    path = folder / "network.onnx"
    onnx.save(network, path)

    model = onnx_tool.loadmodel(path)
    for names in FusionPattern(SMALL_CONV_THEN_ACTIVATION).search_pattern(model.graph):
        model.graph.fuse_postop_node_names(names, True)
        print(names, "became", model.graph.nodemap[names[0]].attr)

    model.graph.fuse_subgraph_iotensors(inputs=["x"], outputs=["c"], nodeop="Residual", name_prefix="Block")
    print("one block was named, and both are fused:", list(model.graph.nodemap))
    model.save_model(folder / "fused.onnx")
    print("verified:", eqfuse.verify(path, folder / "fused.onnx").verified)

    onnx_tool.model_subgraph(path, ["d"], ["e"], save_folder=folder)
    tensors = {"x": rng.random((2, 4, 8, 8), np.float32)}
    expected = run(path, tensors)["y"]
    for level in range(3):
        outputs = run(folder / f"network_level{level}.onnx", tensors)
        print(f"level {level} gives", list(outputs))
        tensors |= outputs
    print("same answer:", np.allclose(tensors["y"], expected))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
