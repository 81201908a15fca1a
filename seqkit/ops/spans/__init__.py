"""Spans, such as names or phrases, that are written as one tag for each step."""
