"""Every cube operator as a batch of matrix products."""

import math
from typing import NamedTuple

from eqfuse.backends.ascend.chip import BLOCK, CUBE_SIDE
from eqfuse.backends.members import Member
from eqfuse.backends.template import factors
from eqfuse.egraph.operators import Form


class Product(NamedTuple):
    """`batch` products of an m by k and a k by n matrix, whose elements have `size` bytes."""

    batch: int
    m: int
    k: int
    n: int
    size: float
    left_bytes: float  # as the factors lie in memory: a convolution unfolds its windows only on the way into L0A
    right_bytes: float
    weights: bool  # whether the right factor is shaped like a model's weights, and so was not just computed


def product_of(cube: Member, size: float) -> Product:
    left, right = factors(cube)
    a, b, result = left.sizes, right.sizes, cube.writes[0].sizes
    attrs = cube.node.op.attrs
    weights = len(b) <= 2
    if cube.form is Form.MATMUL:
        k = a[0] if attrs.get("transA") else a[-1]
        n = result[-1] if len(b) > 1 else 1
        batch = math.prod(b[:-2])  # rows that meet the same right factor are one matrix
        m = math.prod(result) // max(batch * n, 1)
    elif cube.form is Form.EINSUM:
        batch, m, k, n = _einsum(cube)
    else:
        groups, weights = max(attrs["group"], 1), True
        taps = math.prod(b[2:])
        if cube.form is Form.CONV_TRANSPOSE:  # each output sees only the taps that its phase of the stride selects
            taps = math.prod(-(-extent // stride) for extent, stride in zip(b[2:], attrs["strides"], strict=True))
        inputs, outputs = a[1] // groups, result[1] // groups
        # Narrow groups share a block, as a block-diagonal matrix: a depthwise convolution uses a 16th of the cube.
        merged = max(1, min(groups, CUBE_SIDE // max(inputs, outputs, 1)))
        batch, m, n = -(-groups // merged), result[0] * math.prod(result[2:]), outputs * merged
        k = round_up(inputs * merged, block_depth(size)) * taps
    return Product(batch, m, k, n, size, left.elements * size, right.elements * size, weights)


def channels(cube: Member) -> tuple[int, int]:
    """How many channels a result has, and how many elements lie between one and the next."""
    sizes = cube.writes[0].sizes
    if cube.form in (Form.CONV, Form.CONV_TRANSPOSE):
        return sizes[1], math.prod(sizes[2:])
    return math.prod(sizes[-1:]), 1


def block_depth(size: float) -> int:
    """The k of a cube block: 16 for fp16, 32 for int8, 64 for int4."""
    return max(int(BLOCK / size), 1)


def round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def _einsum(cube: Member) -> tuple[int, int, int, int]:
    left, arrow, result = cube.node["equation"].replace(" ", "").partition("->")
    terms = left.split(",")
    sizes: dict[str, int] = {}
    for term, operand in zip(terms, cube.reads, strict=True):
        for letter, size in zip(term, operand.sizes, strict=True):
            sizes[letter] = max(size, sizes.get(letter, 0))
    kept = set(result) if arrow else {letter for letter in sizes if left.count(letter) == 1}
    first, others = set(terms[0]), set("".join(terms[1:]))
    batch, m, k, n = (
        math.prod(sizes[letter] for letter in letters)
        for letters in (kept & first & others, kept - others, sizes.keys() - kept, kept - first)
    )
    return batch, m, k, n
