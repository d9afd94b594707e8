"""GE's Python pass interface, as an adapter onto our pattern language. Only a run that loads passes imports it.

A pass's file sees `namespace` as the package `ge`. Its patterns become ours in `translation`, and each registered
class becomes one rule in `rules`. The `vocabulary` says what each of GE's operators is in ONNX, in both directions.
"""
