"""Reads the files that people train on."""
