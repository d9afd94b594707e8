import numpy as np
from models import parse

POSITIVE = np.array([0.5, 1.0, 2.0, 3.0], np.float32)
NORM = {"g": (4,), "h": (4,), "mean": (4,), "var": POSITIVE}


def model(body, x, y, dtype="float", **weights):
    return parse(f"g ({dtype}[{x}] x) => ({dtype}[{y}] y) {{ {body} }}", **weights)


def halves(shape, value):
    return np.full(shape, value, np.float16)


def normed(layer, x, y, **weights):
    return model(f"c = {layer}  y = BatchNormalization <epsilon = 0.5> (c, g, h, mean, var)", x, y, **NORM, **weights)


EXAMPLES = {
    "fold_batch_norm": [
        normed("Conv <group = 2, pads = [1, 1]> (x, w, b)", "N,6,L", "N,4,L", w=(4, 3, 3), b=(4,)),
        normed("ConvTranspose <group = 2> (x, w)", "N,6,3", "N,4,4", w=(6, 2, 2)),
        normed("Gemm <transB = 1, alpha = 2.0, beta = 3.0> (x, w, b)", "N,3", "N,4", w=(4, 3), b=(1,)),
        normed("MatMul(x, w)", "N,3", "N,4", w=(3, 4)),
    ],
    "fold_scale": [
        model("c = Conv(x, w, b)  y = Mul(s, c)", "N,2,5", "N,4,5", w=(4, 2, 1), b=(4,), s=(4, 1)),
        model("m = MatMul(x, w)  c = Add(b, m)  y = Div(c, s)", "N,S,3", "N,S,4", w=(3, 4), b=(4,), s=POSITIVE),
        model("c = MatMul(x, w)  y = Neg(c)", "3", "4", w=(3, 4)),
        model("c = MatMul(x, w)  y = Mul(c, s)", "N,3", "N,4", "float16", w=halves((3, 4), 0.3), s=halves(4, 3)),
    ],
    "fold_bias": [
        model("c = Conv(x, w)  y = Add(c, t)", "N,2,5", "N,100,5", w=(100, 2, 1), t=()),
        model("c = ConvTranspose(x, w, b)  y = Sub(t, c)", "N,2,5", "N,4,5", w=(2, 4, 1), b=(4,), t=(1, 4, 1)),
        model("m = MatMul(x, w)  c = Add(m, b)  y = Sub(c, t)", "N,S,3", "N,S,4", w=(3, 4), b=(4,), t=(4,)),
    ],
}

NEAR_MISSES = {
    "fold_batch_norm": [normed("MatMul(x, w)", "N,4,3", "N,4,4", w=(3, 4))],  # its channels are the product's rows
    "fold_scale": [
        model("c = MatMul(x, w)  y = Div(s, c)", "N,3", "N,4", w=(3, 4), s=(4,)),
        model("c = MatMul(x, w)  y = Div(c, s)", "N,3", "N,4", w=(3, 4), s=POSITIVE - 1),
        model("c = MatMul(x, w)  y = Mul(c, s)", "N,3", "N,4", w=(3, 1), s=(4,)),
        model("m = MatMul(x, w)  c = Add(m, b)  y = Mul(c, s)", "N,3", "N,4", w=(3, 1), b=(4,), s=(4,)),
        model("c = MatMul(x, w)  y = Div(c, s)", "N,1", "N,1", "int32", w=np.int32([[3]]), s=np.int32([2])),
        model("c = MatMul(x, w)  y = Mul(c, s)", "N,3", "N,4", "float16", w=halves((3, 4), 300), s=halves(4, 300)),
        model("c = MatMul(x, w)  y = Mul(c, s)", "N,3", "N,4", "float16", w=halves((3, 4), 1e-3), s=halves(4, 1e-3)),
    ],
    "fold_bias": [
        model("c = Conv(x, w)  y = Add(c, t)", "N,2,4", "N,4,4", w=(4, 2, 1), t=(4,)),
        model("c = MatMul(x, w)  y = Add(c, t)", "N,3", "N,4", w=(3, 4), t=(4,)),  # that is the bias already
    ],
}
