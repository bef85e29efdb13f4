"""Reproduced studies, one folder each, and the benchmark."""
