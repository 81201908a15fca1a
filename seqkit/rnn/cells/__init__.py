"""Recurrent cells: one step of one example. They know nothing of batches or of loops."""
