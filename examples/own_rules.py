"""One rule of each kind. Run this file to see them at work, or pass it to `eqfuse optimize --passes`."""

import numpy as np
import onnx

import eqfuse
from eqfuse.language import Node, Refusal, Value, composite, constant, kernel_rule, optional, rule, variables
from eqfuse.ops import Add, AveragePool, Conv, MaxPool, Sigmoid, Tanh

x, w, b, skip, conv = variables("x w b skip conv")


@rule(AveragePool(Conv(x, constant(w), kernel_shape=[1, 1], strides=[1, 1], pads=[0, 0, 0, 0]).named(conv)))
def pool_first(x: Value, w: Value, conv: Node, node: Node) -> Value:
    """Averaging commutes with a pointwise Conv, which then has fewer pixels to work on."""
    return Conv(AveragePool(x, **node.op.attrs), w, group=conv["group"])


@kernel_rule(Add(Conv(x, w, optional(b)), skip).read_by(1).unless_followed_by(MaxPool))
def conv_residual() -> bool:
    """A Conv and its residual Add are one kernel, if one node reads the sum and it is no MaxPool."""
    return True


@composite(Tanh(Sigmoid(x.typed("float32"))), name="Squash", domain="vendor", attributes={"engine": "lookup"})
def squash(x: Value) -> bool | Refusal:
    """Leave this pair to a vendor's library, which takes only images."""
    return x.rank == 4 or Refusal(f"the library takes 4 axes, not {x.rank}")


def small_model() -> onnx.ModelProto:
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 18]>
        example (float[1,64,56,56] image) => (float[1,64,28,28] result) {
            [conv1] a = Conv<pads=[1,1,1,1]>(image, w1)
            [add] b = Add(a, image)
            [conv2] c = Conv(b, w2)
            [pool] d = AveragePool<kernel_shape=[2,2], strides=[2,2]>(c)
            [sigmoid] e = Sigmoid(d)
            [tanh] result = Tanh(e)
        }""")
    random = np.random.default_rng(0)
    for name, size in (("w1", 3), ("w2", 1)):
        weights = random.normal(0, 0.05, (64, 64, size, size)).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    return model


if __name__ == "__main__":
    result = eqfuse.optimize(small_model(), passes=__file__)
    print(result)
    for kernel in result.report["kernels"]:
        print(" ", "+".join(kernel["ops"]))
    print(eqfuse.explain(small_model(), passes=__file__, rule="pool_first"))
