"""Defaults and choices that the command line shows before it has imported anything heavy."""

TARGET = "Ascend310P3"
STRATEGIES = ("optimal", "greedy", "atc", "none")
EMIT_MODES = ("functions", "flat")
TIME_LIMIT = 45.0  # seconds
