"""Penalties: one small class each, with one method that returns a cvxpy expression."""

from pqr_cvx.model.penalties.base import Custom, Penalty, Sum
from pqr_cvx.model.penalties.fused import Fused
from pqr_cvx.model.penalties.norms import L1, L2, GroupLasso

__all__ = ["L1", "L2", "Custom", "Fused", "GroupLasso", "Penalty", "Sum"]
