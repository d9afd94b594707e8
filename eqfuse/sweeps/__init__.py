"""`eqfuse compare`: many searches, over models, targets and strategies, and what they say about each other."""

from eqfuse.sweeps.workflow import Comparison, compare

__all__ = ["Comparison", "compare"]
