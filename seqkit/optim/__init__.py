"""Gradients and updates that touch only the rows of a table that were read."""
