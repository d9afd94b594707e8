"""Terms that hold or use dynamic sizes, built from the tensors that first have those sizes."""

from collections.abc import Sequence

from onnx_ir import DataType

from eqfuse.egraph import dims
from eqfuse.egraph.dims import Dim
from eqfuse.egraph.graph import EGraph
from eqfuse.egraph.normal_form import integers
from eqfuse.egraph.ops import Concat, Gather, Reshape, Shape, Unsqueeze
from eqfuse.egraph.terms import Type, Value


def reshape(graph: EGraph, x: Value, shape: Sequence[Dim]) -> Value | None:
    """`x` under `shape` at every size, empty tensors included, with a constant operand where one can say that."""
    shape = tuple(shape)
    if shape == x.shape:
        return x
    if 0 in shape:
        operand = size_vector(graph, shape)
        return operand and Reshape(x, operand, allowzero=1)
    # In Reshape's operand, 0 copies the input's size.
    target = [0 if not isinstance(n, int) and x.shape[i : i + 1] == (n,) else n for i, n in enumerate(shape)]
    computed = [i for i, size in enumerate(target) if not isinstance(size, int)]
    if len(computed) == 1 and all(dims.lowest(size) > 0 for i, size in enumerate(shape) if i != computed[0]):
        target[computed.pop()] = -1
    if not computed:
        return Reshape(x, integers(dims.static(target) or ()))
    if all(dims.lowest(shape[i]) > 0 for i in computed):
        operand = size_vector(graph, target)
        return operand and Reshape(x, operand)
    operand = size_vector(graph, shape)
    return operand and Reshape(x, operand, allowzero=1)


def size_vector(graph: EGraph, sizes: Sequence[Dim]) -> Value | None:
    """An int64 vector that holds `sizes`, or None if no tensor has one of them."""
    return graph.with_content(Type(DataType.INT64, (len(sizes),)), tuple(sizes)) or assemble(graph, sizes)


def assemble(graph: EGraph, sizes: Sequence[Dim]) -> Value | None:
    """`sizes` built anew: runs of constants and runs of one tensor's dimensions, concatenated."""
    parts: list[Value] = []
    start = 0
    while start < len(sizes):
        end = start + 1
        while end < len(sizes) and _source(graph, sizes[end]) is _source(graph, sizes[start]) is not None:
            end += 1
        if (part := _run(graph, sizes[start:end])) is None:
            return None
        parts.append(part)
        start = end
    return parts[0] if len(parts) == 1 else Concat(*parts, axis=0) if parts else integers([])


def _source(graph: EGraph, size: Dim) -> object:
    return int if isinstance(size, int) else graph.origins.get(size, (None,))[0]


def _run(graph: EGraph, sizes: Sequence[Dim]) -> Value | None:
    if (fixed := dims.static(sizes)) is not None:
        return integers(fixed)
    if sizes[0] not in graph.origins:
        scalar = graph.with_content(Type(DataType.INT64, ()), (sizes[0],))
        vector = graph.with_content(Type(DataType.INT64, (1,)), (sizes[0],))
        return vector or (scalar and Unsqueeze(scalar, axes=[0]))
    tensor = graph.find(graph.origins[sizes[0]][0])
    axes = [graph.origins[size][1] for size in sizes]
    if axes == list(range(axes[0], axes[-1] + 1)) and (graph.opset >= 15 or len(axes) == tensor.rank):
        return Shape(tensor, start=axes[0], end=axes[-1] + 1)
    return Gather(Shape(tensor), integers(axes))
