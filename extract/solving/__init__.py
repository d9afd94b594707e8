"""The workings of `greedy` and `exact`."""
