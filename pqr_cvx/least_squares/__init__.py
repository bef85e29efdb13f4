"""Weighted least squares with blocks of effects.

``absorb`` partials the effects out, after ``orthogonalise`` has conditioned any blocks of slopes.
``collinearity`` finds the terms that then vanish, and ``within`` regresses on the others.
"""
