"""Weighted least squares with blocks of effects: partialling out, and collinearity."""
