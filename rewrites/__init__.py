"""Every rule: algebra, decomposition, recognition and fusion."""
