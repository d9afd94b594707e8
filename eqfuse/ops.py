"""Every ONNX operator, for both sides of a rule: `from eqfuse.ops import Add, Conv`. See `eqfuse.language`."""

from eqfuse.egraph import ops


def __getattr__(name: str) -> ops.Constructor:
    return ops.__getattr__(name)
