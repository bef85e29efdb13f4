"""Grids of λ, and rules that choose among them."""
