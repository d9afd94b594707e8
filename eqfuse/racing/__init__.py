"""The last step on the `onnxruntime` target: time the original against the result, and keep the faster."""
