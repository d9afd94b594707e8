"""Targets: what may share a kernel, what it costs, and how a plan is written as ONNX."""
