"""Losses over many classes or over whole paths, and what they are made of."""
