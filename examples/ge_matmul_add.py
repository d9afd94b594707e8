"""A GE pass that makes one GEMM of a MatMul and an Add, with its graphs built by hand.

eqfuse explain model.onnx --passes examples/ge_matmul_add.py --rule MatMulAddToGemm
"""

from ge.es import GraphBuilder
from ge.es.math import GEMM
from ge.es.nn import BatchMatMulV2
from ge.passes import PassStage, PatternFusionPass, create_pattern, create_replacement, register_fusion_pass


@register_fusion_pass(name="MatMulAddToGemm", stage=PassStage.BEFORE_INFER_SHAPE)
class MatMulAddToGemm(PatternFusionPass):
    """A product of two matrices plus a bias is a GEMM."""

    def patterns(self):
        for bias_first in (False, True):  # operands match by position, so each order is a pattern
            builder = GraphBuilder("bias_first" if bias_first else "bias_last")
            left, right, bias = builder.create_inputs(3)
            product = BatchMatMulV2(left, right)  # what GE makes of ONNX's MatMul
            total = bias + product if bias_first else product + bias
            yield create_pattern(builder.build_and_reset([total])).capture_tensor(product)

    def meet_requirements(self, match_result):
        product = match_result.get_captured_tensor(0).node
        return all(len(product.get_input_desc(i).shape) == 2 for i in (0, 1))

    def replacement(self, match_result):
        builder = GraphBuilder("gemm")
        one = builder.create_scalar_float(1.0)
        return create_replacement(builder.build_and_reset([GEMM(*builder.create_inputs(3), one, one)]))
