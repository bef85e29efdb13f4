"""An interior-point method that uses the panel's structure, for any LP or QP penalty."""

from pqr_cvx.solvers.structured.driver import solve

__all__ = ["solve"]
