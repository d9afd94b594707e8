"""Defaults and choices that the command line shows before it has imported anything heavy."""

TARGET = "Ascend310P3"
STRATEGIES = ("none", "atc", "autofuse", "tvm", "xla", "greedy", "optimal")
EMIT_MODES = ("functions", "flat", "atc")
TIME_LIMIT = 45.0  # seconds
