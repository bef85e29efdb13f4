"""The only code that solves. It returns plain arrays with a certificate, or raises."""

from pqr_cvx.solvers.dispatch import Estimate, solve

__all__ = ["Estimate", "solve"]
