"""Searches over tokens, for any step function."""
