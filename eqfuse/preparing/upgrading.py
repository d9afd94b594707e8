"""`--opset`: raising a model's opset, so that newer named operators can be written."""

import onnx_ir as ir

from eqfuse.egraph.errors import InputError
from eqfuse.egraph.normal_form import NEWEST
from eqfuse.preparing.conversion import convert


def upgrade(model: ir.Model, opset: int) -> ir.Model:
    """Bring `model` up to `opset`, in place. Raises InputError if that is lower or unknown, or a node cannot follow."""
    current = model.opset_imports.get("", 1)
    if not 1 <= opset <= NEWEST:
        raise InputError(f"The installed onnx knows no opset {opset}; give --opset a number up to {NEWEST}.")
    if opset < current:
        raise InputError(f"The model already has opset {current}, and --opset {opset} cannot lower it; leave it out.")
    return convert(model, opset)
