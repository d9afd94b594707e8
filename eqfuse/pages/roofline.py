"""What a roofline plot needs: the arithmetic in a kernel, and the peaks of a chip."""

import math
from typing import Any

from onnx_ir import DataType

from eqfuse.backends.ascend.attention import heads_of
from eqfuse.backends.ascend.chip import CUBE_SIDE
from eqfuse.backends.ascend.products import block_depth, product_of
from eqfuse.backends.ascend.target import Ascend
from eqfuse.backends.members import Member, describe
from eqfuse.backends.template import factors
from eqfuse.egraph.constants import itemsize
from eqfuse.egraph.foreign import body_of
from eqfuse.egraph.kernels import Kernel, Plan, Target
from eqfuse.egraph.operators import Form, Kind
from eqfuse.egraph.pricing import Pricer
from eqfuse.egraph.terms import Node
from eqfuse.rewrites.atc.gate import Switched

_HALF = 2  # bytes of an fp16 element


def operations(kernel: Kernel) -> int:
    """Two for each multiply-add of a product, without padding, and any other operator's work for each element."""
    return sum(map(_operations, kernel.nodes))


def peaks(target: Target, plan: Plan) -> dict[str, Any] | None:
    """The chip's nominal bytes and operations a microsecond, or None for a target that is no chip."""
    while isinstance(target, Pricer | Switched):
        target = target.target
    if not isinstance(target, Ascend):
        return None
    chip = target.chip
    sizes = {"int8": 1, "fp16": _HALF} if any(map(_quantised, plan.kernels)) else {"fp16": _HALF}
    cube = 2 * CUBE_SIDE * CUBE_SIDE * chip.cube_cores * chip.mhz
    compute = {f"cube, {name}": cube * block_depth(size) for name, size in sizes.items()}
    compute["vector, fp16"] = chip.vector_bytes / _HALF * chip.vector_cores * chip.mhz
    return {"memory": chip.memory_gbps * 1000, "compute": list(compute.items())}


def _operations(node: Node) -> int:
    if (body := body_of(node.source)) is not None:
        return operations(body)
    if node.kind not in (Kind.CUBE, Kind.ELEMENTWISE, Kind.REDUCTION):
        return 0
    member = describe(node, itemsize)
    if node.kind is Kind.CUBE:
        return 2 * _multiply_adds(member)
    elements = member.elements if member.rows is None else member.rows.number * member.rows.length
    return round(elements * max(member.operator.work, 1))


def _multiply_adds(cube: Member) -> int:
    if cube.form is Form.ATTENTION:
        heads = heads_of(cube, itemsize)
        return heads.number * heads.queries * heads.keys * (heads.depth + heads.value_depth)
    if cube.form in (Form.CONV, Form.CONV_TRANSPOSE):  # `product_of` pads their channels to whole blocks
        image, weights = factors(cube)
        return (cube.writes[0] if cube.form is Form.CONV else image).elements * math.prod(weights.sizes[1:])
    product = product_of(cube, _HALF)
    return product.batch * product.m * product.k * product.n


def _quantised(kernel: Kernel) -> bool:
    narrow = any(value.dtype in (DataType.INT8, DataType.UINT8) for value in kernel.inputs)
    return narrow and any(node.kind is Kind.CUBE for node in kernel.nodes)
