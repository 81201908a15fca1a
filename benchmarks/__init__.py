"""Measures seqkit beside its peers: ``python -m benchmarks --help``."""
