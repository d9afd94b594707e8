"""onnx-tool's interface for fusing and cutting graphs: `import eqfuse.onnx_tool as onnx_tool`.

Its names and signatures are onnx-tool's. `docs/onnx-tool.md` says where the behaviour differs.
"""

from eqfuse.onnx_tool.fusion import FusionPattern, create_descs_from_nodenames
from eqfuse.onnx_tool.graph import Graph
from eqfuse.onnx_tool.model import Model, loadmodel, model_subgraph, save_model
from eqfuse.onnx_tool.node import Node

__all__ = [
    "FusionPattern",
    "Graph",
    "Model",
    "Node",
    "create_descs_from_nodenames",
    "loadmodel",
    "model_subgraph",
    "save_model",
]
