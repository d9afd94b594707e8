"""A cost model of your own: a roofline with a price for each launch.

eqfuse compare model.onnx --strategy optimal --target Ascend310P3,examples/roofline.py:Roofline
"""

import math

from eqfuse import Kernel, Kind, Node, Price, Refusal

LAUNCH_US = 2.0
BYTES_PER_US = 200_000
OPERATIONS_PER_US = 20_000_000


class Roofline:
    name = "roofline"
    unit = "us"

    def may_grow(self, kernel: Kernel) -> bool | Refusal:
        """A refusal here also rules out every larger kernel, which keeps the search small."""
        anchors = [node for node in kernel.nodes if node.kind in (Kind.CUBE, Kind.REDUCTION)]
        if len(anchors) > 1:
            return Refusal("a kernel has one product or one reduction")
        if any(node.kind is Kind.CUBE and not set(node.operands) <= set(kernel.inputs) for node in anchors):
            return Refusal("a product reads its operands from memory")
        return len(kernel.nodes) <= 6 or Refusal("a kernel has at most six nodes")

    def price(self, kernel: Kernel) -> Price | Refusal:
        if all(node.kind in (Kind.VIEW, Kind.HOST, Kind.CONSTANT) for node in kernel.nodes):
            return Price(0)
        traffic = sum(value.nbytes for value in (*kernel.inputs, *kernel.stores))
        pipes = {"memory": traffic / BYTES_PER_US, "compute": sum(map(operations, kernel.nodes)) / OPERATIONS_PER_US}
        return Price(LAUNCH_US + max(pipes.values()), traffic, pipes)


def operations(node: Node) -> int:
    if node.kind is not Kind.CUBE:
        return node.output.elements
    depth = math.prod(node.inputs[1].sizes[1:]) if "Conv" in node.name else math.prod(node.inputs[0].sizes[-1:])
    return 2 * depth * node.output.elements
