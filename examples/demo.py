"""Write a ResNet-50 with seeded random weights:  python examples/demo.py [OUT.onnx]

The onnx wheel ships the architecture with every weight equal to one constant. That would let an optimizer merge
layers that really differ, and would hide a wrong rewrite, so each weight is drawn at the scale that its role needs.
"""

import math
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from eqfuse.files import load_model, save_model

ARCHITECTURE = Path(onnx.__file__).parent / "backend/test/data/light/light_resnet50.onnx"


def draw(rng: np.random.Generator, reader: ir.Node, position: int, shape: tuple[int, ...]) -> np.ndarray:
    """A weight for input `position` of `reader` that keeps the activations near unit size."""
    match reader.op_type, position:
        case "Conv" | "Gemm", 1:
            return rng.normal(0, math.sqrt(2 / math.prod(shape[1:])), shape)
        case "BatchNormalization", 1:
            # At full scale, each of the sixteen residual sums would double the variance.
            is_summed = any(user.op_type == "Sum" for user in reader.successors())
            return rng.uniform(0.8, 1.2, shape) * (0.4 if is_summed else 1)
        case "BatchNormalization", 4:  # The variance.
            return rng.uniform(0.8, 1.2, shape)
        case _:  # Biases and means.
            return rng.normal(0, 0.05, shape)


def resnet50(seed: int = 0) -> ir.Model:
    model = load_model(ARCHITECTURE)
    graph = model.graph
    # The file is of IR version 3, which lists every weight as an input too.
    model.ir_version = 4
    graph.inputs[:] = [value for value in graph.inputs if not value.is_initializer()]

    rng = np.random.default_rng(seed)
    fillers = [node for node in graph if node.op_type == "ConstantOfShape"]
    for node in graph:
        if node.op_type in ("Conv", "Gemm", "BatchNormalization"):
            for position, old in enumerate(node.inputs[1:], start=1):
                shape = old.shape if old.is_initializer() else old.producer().inputs[0].const_value.numpy()
                weight = draw(rng, node, position, tuple(shape)).astype(np.float32)
                graph.initializers[old.name] = new = ir.val(old.name, const_value=ir.tensor(weight))
                node.replace_input_with(position, new)
    graph.remove(fillers, safe=True)
    for unused in [name for name, value in graph.initializers.items() if not value.uses()]:
        del graph.initializers[unused]
    return model


if __name__ == "__main__":
    path = Path(sys.argv[1] if len(sys.argv) > 1 else "build/resnet50.onnx")
    path.parent.mkdir(parents=True, exist_ok=True)
    save_model(resnet50(), path)
