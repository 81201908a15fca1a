"""Losses over many classes (softmax and sampled losses), and over paths (CTC and the CRF)."""
