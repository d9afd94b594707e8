"""Choosing: exact and greedy extraction."""
