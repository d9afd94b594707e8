"""Times for kernels that are not measured: a rough roofline, scaled by how measured kernels of their kind compared."""

import math
import statistics

from eqfuse.egraph.kernels import Kernel
from eqfuse.egraph.operators import Form, Kind
from eqfuse.egraph.terms import Node

# Per microsecond, on one core of a recent server.
_MULTIPLY_ADDS = 40_000
_VECTOR_STEPS = 10_000
_BYTES = 15_000


class Estimates:
    def __init__(self) -> None:
        self._ratios: dict[tuple[str, ...], list[float]] = {}

    def learn(self, kernel: Kernel, microseconds: float) -> None:
        self._ratios.setdefault(tuple(kernel.ops), []).append(microseconds / roofline(kernel))

    def has_seen(self, kernel: Kernel) -> bool:
        return tuple(kernel.ops) in self._ratios

    def of(self, kernel: Kernel) -> float:
        return roofline(kernel) * statistics.median(self._ratios.get(tuple(kernel.ops), [1.0]))


def traffic(kernel: Kernel) -> int:
    """The bytes that it reads and writes. Of a table or a sliced tensor it reads only what it gives."""
    written = sum(value.nbytes for value in kernel.stores)
    operator = kernel.nodes[0].op.operator
    if operator is not None and operator.form in (Form.LOOKUP, Form.SELECT):
        return 2 * written
    return written + sum(value.nbytes for value in kernel.inputs)


def roofline(kernel: Kernel) -> float:
    return 1 + max(sum(map(_arithmetic, kernel.nodes)), traffic(kernel) / _BYTES)


def _arithmetic(node: Node) -> float:
    if (operator := node.op.operator) is None:
        return 0
    first, result = node.inputs[0], node.output
    if operator.kind is not Kind.CUBE:
        return max(first.elements, result.elements) * operator.work / _VECTOR_STEPS
    second = node.input(operator.weights) or first
    if operator.form in (Form.CONV, Form.CONV_TRANSPOSE):
        places = result if operator.form is Form.CONV else first
        return places.elements * math.prod(second.sizes[1:]) / _MULTIPLY_ADDS
    # For matrices of m x k, k x n and m x n elements, this root is m k n.
    batches = max(math.prod(result.sizes[:-2]), 1) if second.rank > 2 else 1
    return math.sqrt(first.elements * second.elements * result.elements / batches) / _MULTIPLY_ADDS
