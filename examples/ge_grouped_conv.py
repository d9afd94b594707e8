"""A GE pass that takes a grouped convolution apart. That is rarely cheaper, so force it to see what it costs.

eqfuse optimize model.onnx --passes examples/ge_grouped_conv.py --force SplitGroupedConv
"""

from ge.es import GraphBuilder
from ge.es.math import ConcatV2, Split
from ge.es.nn import Conv2D
from ge.passes import DecomposePass, PassStage, infer_shape, register_decompose_pass

MOST_GROUPS = 8


@register_decompose_pass(name="SplitGroupedConv", stage=PassStage.AFTER_INFER_SHAPE, op_types=["Conv2D"])
class SplitGroupedConv(DecomposePass):
    """A convolution in groups is one convolution for each group, side by side."""

    def meet_requirements(self, node):
        return 1 < node.get_attr("groups") <= MOST_GROUPS

    def replacement(self, node):
        groups = node.get_attr("groups")
        window = {key: node.get_attr(key) for key in ("strides", "pads", "dilations", "data_format")}
        builder = GraphBuilder("groups")
        # The image is cut along its channels; the filter and the bias, if there is one, along their first axis.
        inputs = zip((1, 0, 0), builder.create_inputs(node.get_inputs_size()), strict=False)
        pieces = [Split(axis, tensor, groups, num_split=groups) for axis, tensor in inputs]
        results = [Conv2D(*operands, **window) for operands in zip(*pieces, strict=True)]
        graph = builder.build_and_reset([ConcatV2(results, 1, N=groups)])
        infer_shape(graph, node)
        return graph
