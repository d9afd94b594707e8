"""A GE pass that drops an added zero, with its pattern and replacement written as expressions.

eqfuse optimize model.onnx --passes examples/ge_add_zero.py
"""

import numpy as np
from ge.passes import PassStage, PatternFusionPass, pattern, register_fusion_pass


@register_fusion_pass(name="AddZero", stage=PassStage.BEFORE_INFER_SHAPE)
class AddZero(PatternFusionPass):
    """x + 0 is x."""

    @pattern
    def plus_constant(self, inputs):
        return inputs[0] + 0  # any constant matches here: GE compares values only when it is told to

    def meet_requirements(self, match_result):
        [constant] = [node for node in match_result.get_matched_nodes() if node.type == "Const"]
        return not np.any(constant.get_attr("value").data)

    def replacement(self, inputs):
        return inputs[0]
