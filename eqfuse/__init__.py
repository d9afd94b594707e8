"""An equality-saturation optimizer for ONNX."""
