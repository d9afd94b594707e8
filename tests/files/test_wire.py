"""Cutting and splicing, held to protobuf's own results."""

import io

import numpy as np
import onnx
import pytest
from file_models import holding, weight, weighted_model
from onnx import helper

from eqfuse.files import load_model, save_model, to_proto
from eqfuse.files.traversal import bodies, tensor_messages
from eqfuse.files.wire import cut_weights


@pytest.mark.parametrize("width", [15, 16, 64, 730])  # Below and at the threshold; lengths of 2, 3 and 4 bytes.
def test_cutting_leaves_everything_but_the_weights(width):
    model = weighted_model(width)
    data = model.SerializeToString()
    cut = onnx.load_model_from_string(cut_weights(io.BytesIO(data)))
    tensors = [tensor for body in bodies(cut) for tensor in tensor_messages(body) if tensor.external_data]
    assert len(tensors) == (4 if width >= 16 else 0)
    for tensor in tensors:
        _, offset, length = (entry.value for entry in tensor.external_data)
        tensor.raw_data = data[int(offset) :][: int(length)]
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
    assert cut == model


@pytest.mark.parametrize("width", [15, 16, 64, 730])
def test_splicing_gives_protobufs_own_bytes(width, tmp_path):
    proto = weighted_model(width)
    proto.graph.initializer[1].doc_string = "A field after the data."
    proto.graph.initializer[1].metadata_props.add(key="a", value="b")
    onnx.save(proto, tmp_path / "in.onnx")
    model = load_model(tmp_path / "in.onnx")
    save_model(model, tmp_path / "out.onnx")
    assert (tmp_path / "out.onnx").read_bytes() == to_proto(model).SerializeToString()
    assert onnx.load(tmp_path / "out.onnx").graph.initializer[1] == proto.graph.initializer[1]


def test_typed_fields(tmp_path):
    values = np.arange(100_000) - 7
    types = {"f": onnx.TensorProto.FLOAT, "d": onnx.TensorProto.DOUBLE, "i": onnx.TensorProto.INT64}
    tensors = [helper.make_tensor(name, dtype, values.shape, values.tolist()) for name, dtype in types.items()]
    onnx.save(holding(*tensors), tmp_path / "m.onnx")
    initializers = load_model(tmp_path / "m.onnx").graph.initializers
    assert [np.array_equal(initializers[name].const_value.numpy(), values) for name in types] == [True] * 3


def test_a_message_in_two_parts_is_merged_as_protobuf_would(tmp_path):
    parts = [holding(weight(name, (400, 400), seed)) for seed, name in enumerate("ab")]
    (tmp_path / "m.onnx").write_bytes(b"".join(part.SerializeToString() for part in parts))
    assert (
        to_proto(load_model(tmp_path / "m.onnx")).graph.initializer == onnx.load(tmp_path / "m.onnx").graph.initializer
    )
