"""Cutting a model into three that run in turn: what comes before a chosen part, the part, and what comes after."""

from eqfuse.splitting.workflow import Split, split

__all__ = ["Split", "split"]
