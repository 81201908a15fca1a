"""Recurrent cells, and the engine that runs them along a batch."""
