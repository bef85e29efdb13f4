"""Labelled, frozen views of fits."""
