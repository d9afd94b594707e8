"""The operator table: all that is known about each ONNX operator. Whatever is not here is opaque."""

from dataclasses import dataclass
from enum import Enum


class Kind(Enum):
    CUBE = "cube"  # matrix products and convolutions
    ELEMENTWISE = "elementwise"  # with broadcasting
    REDUCTION = "reduction"  # also whatever holds one: norms, Softmax, pooling
    VIEW = "view"  # the same bytes under another shape
    MOVEMENT = "movement"  # copies elements and computes nothing
    OPAQUE = "opaque"
    # These two describe a node, whatever its operator: see `Node.kind`.
    HOST = "host"  # arithmetic on shapes
    CONSTANT = "constant"  # known ahead of time, but too large to store


@dataclass(frozen=True, slots=True)
class Operator:
    name: str
    kind: Kind
    work: float = 0  # vector instructions per element
    commutative: bool = False  # when it has two operands
    broadcasts: bool = False  # pointwise, over operands that all broadcast as in numpy
    predicate: bool = False  # its result is boolean
    random: bool = False
    folds: bool = True  # may be computed ahead of time


def _rows(kind: Kind, names: str, work: float = 0, **traits: bool) -> list[Operator]:
    return [Operator(name, kind, work, **traits) for name in names.split()]


def _pointwise(names: str, work: float, **traits: bool) -> list[Operator]:
    return _rows(Kind.ELEMENTWISE, names, work, broadcasts=True, **traits)


OPERATORS = {
    operator.name: operator
    for operator in [
        *_rows(Kind.CUBE, "Conv ConvTranspose MatMul Gemm Einsum Attention"),
        *_rows(Kind.CUBE, "MatMulInteger ConvInteger QLinearMatMul QLinearConv"),
        *_pointwise("Add Mul Sum Max Min", 1, commutative=True),
        *_pointwise("And Or Xor Equal", 1, commutative=True, predicate=True),
        *_pointwise("Not Less LessOrEqual Greater GreaterOrEqual IsNaN IsInf", 1, predicate=True),
        *_pointwise("Sub Neg Abs Relu LeakyRelu Cast Floor Ceil Round", 1),
        *_pointwise("BitwiseAnd BitwiseOr BitwiseXor BitwiseNot BitShift", 1),
        *_pointwise("Div Reciprocal Sqrt Exp Log Where Clip Mean ThresholdedRelu", 2),
        *_pointwise("PRelu Sign Softsign HardSigmoid Mod", 4),
        *_pointwise("HardSwish Pow", 5),
        *_pointwise("Sigmoid Softplus Elu Selu Celu", 6),
        *_pointwise("Swish", 7),
        *_pointwise("Tanh", 8),
        *_pointwise("Erf Sin Cos Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh", 14),
        *_pointwise("Mish", 15),
        *_pointwise("Gelu", 18),
        *_rows(Kind.ELEMENTWISE, "BatchNormalization", 2),
        *_rows(Kind.ELEMENTWISE, "RotaryEmbedding", 3),
        # Folding these would turn a quantised model into a float one.
        *_rows(Kind.ELEMENTWISE, "QuantizeLinear DequantizeLinear", 3, folds=False),
        *_rows(Kind.REDUCTION, "ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd", 1),
        *_rows(Kind.REDUCTION, "ReduceL1 ReduceL2 ReduceSumSquare ReduceLogSum ArgMax ArgMin", 2),
        *_rows(Kind.REDUCTION, "ReduceLogSumExp", 5),
        *_rows(Kind.REDUCTION, "GlobalAveragePool GlobalMaxPool MaxPool AveragePool", 1),
        *_rows(Kind.REDUCTION, "Softmax LogSoftmax", 7),
        *_rows(Kind.REDUCTION, "LayerNormalization InstanceNormalization GroupNormalization", 8),
        *_rows(Kind.REDUCTION, "RMSNormalization", 5),
        *_rows(Kind.VIEW, "Reshape Flatten Squeeze Unsqueeze Identity Dropout"),
        *_rows(Kind.MOVEMENT, "Transpose Concat Split Slice Gather Expand Tile Pad"),
        *_rows(Kind.OPAQUE, "Shape Size Range ConstantOfShape"),
        *_rows(Kind.OPAQUE, "RandomNormal RandomUniform RandomNormalLike RandomUniformLike", random=True, folds=False),
        *_rows(Kind.OPAQUE, "Bernoulli Multinomial", random=True, folds=False),
    ]
}
