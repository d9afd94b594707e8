"""`eqfuse explain`: why the plan is as it is, and what another would cost."""

from eqfuse.explaining.questions import Explanation, explain

__all__ = ["Explanation", "explain"]
