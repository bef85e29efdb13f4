"""Rendering: tables from text cells, and plots from arrays. Nothing here reads a ``Result``."""
