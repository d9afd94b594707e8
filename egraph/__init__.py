"""Representing: the term language, lifting, patterns and saturation."""
