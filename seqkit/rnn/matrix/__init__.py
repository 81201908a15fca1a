"""Recurrences whose state is a matrix: ``linear_attention``, and the layers built on it."""
