"""Keeping apart in the written model what the plan keeps apart.

onnxruntime fuses an Add into the LayerNormalization that reads it whenever it knows their shapes, even where that
measures slower than the two kernels. It leaves a Sum alone, and a Sum of two tensors is their Add, bit for bit.
"""

from collections.abc import Iterable

from onnx_ir import DataType

from eqfuse.backends.emit import Emitted
from eqfuse.egraph.kernels import Plan, Step


def keep_apart(emitted: Emitted, plans: Iterable[Plan]) -> None:
    """Turn into a Sum each residual Add that is a kernel of its own in front of a norm."""
    steps = [step for plan in plans for step in plan.steps]
    normalised = {value for step in steps if _is_layer_norm(step) for value in step.kernel.inputs}
    names = {
        emitted.kernel_names[step.kernel]
        for step in steps
        if _is_residual(step) and step.kernel.stores[0] in normalised
    }
    for node in emitted.model.graph.all_nodes():
        if node.name in names and node.op_type == "Add":
            node.op_type = "Sum"


def _is_layer_norm(step: Step) -> bool:
    return step.price.details.get("runs_as", step.kernel.ops) == ["LayerNormalization"]


def _is_residual(step: Step) -> bool:
    add = step.kernel.nodes[0]
    if step.kernel.ops != ["Add"] or add.op.operator is None:
        return False
    return add.output.dtype in (DataType.FLOAT, DataType.FLOAT16) and add.inputs[0].rank == add.inputs[1].rank
