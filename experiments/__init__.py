"""Reproduced studies, one module each, written on the library's public names."""
