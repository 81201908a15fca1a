"""Layers: whole models, or parts of them, that run along sequences."""
