"""Huawei's Ascend chips: their figures, and the time that a kernel is predicted to take on them."""
