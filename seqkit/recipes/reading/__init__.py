"""Readers for the data files that the recipes accept."""
