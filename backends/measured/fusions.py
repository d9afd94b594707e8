"""The operators that onnxruntime's CPU optimizer may turn into one kernel (`core/optimizer` in its source).

This only says which kernels are worth trying. Whether one is fused depends on order, shapes, types and the version
of onnxruntime, so the target asks onnxruntime itself about each.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Fusion:
    """Each slot holds one operator, of any of the names between its bars."""

    needs: tuple[frozenset[str], ...]
    allows: tuple[frozenset[str], ...]

    def has_room_for(self, ops: Sequence[str]) -> bool:
        return _seated(ops, (*self.needs, *self.allows))

    def is_complete(self, ops: Sequence[str]) -> bool:
        return self.has_room_for(ops) and all(
            sum(op in slot for op in ops) >= count for slot, count in Counter(self.needs).items()
        )


def _fusion(needs: str, allows: str = "") -> Fusion:
    needed, allowed = (tuple(frozenset(slot.split("|")) for slot in slots.split()) for slots in (needs, allows))
    return Fusion(needed, allowed)


def _seated(ops: Sequence[str], slots: tuple[frozenset[str], ...]) -> bool:
    """Whether each operator can have a slot of its own."""
    if not ops:
        return True
    fitting = (slots.index(slot) for slot in set(slots) if ops[0] in slot)
    return any(_seated(ops[1:], slots[:i] + slots[i + 1 :]) for i in fitting)


_ACTIVATION = "Relu|LeakyRelu|Clip|Sigmoid|HardSigmoid|Tanh"
_DQ = "DequantizeLinear"
_QUANTISED = "Conv|Gemm|MatMul|Add|Mul|Concat|Sigmoid|LeakyRelu|Softmax|AveragePool|GlobalAveragePool|MaxPool"

FUSIONS = {
    "FusedConv": _fusion("Conv", f"Add|Sum {_ACTIVATION}|HardSwish"),
    "FusedGemm": _fusion(f"Gemm {_ACTIVATION}|Elu|Selu|Softplus|Softsign|ThresholdedRelu"),
    "Gemm": _fusion("MatMul Add", _ACTIVATION),
    "FusedMatMul": _fusion("MatMul", "Transpose Transpose Mul|Div Mul|Div"),
    "QuickGelu": _fusion("Sigmoid Mul", "Mul"),
    "Gelu": _fusion("Div Erf Add Mul Mul", "Add"),
    "BiasGelu": _fusion("Add Gelu"),
    "LayerNormalization": _fusion("ReduceMean Sub Pow ReduceMean Add Sqrt Div Mul Add", "Add"),
    "SimplifiedLayerNormalization": _fusion("Pow ReduceMean Add Sqrt Div Mul"),
    "SkipLayerNormalization": _fusion("Add LayerNormalization", "Add"),
    "MatMulIntegerToFloat": _fusion("MatMulInteger Cast Mul", "Mul Add"),
    "QLinear operators": _fusion(f"{_DQ} {_QUANTISED} QuantizeLinear", f"{_DQ} {_DQ} Relu|Clip"),
}
