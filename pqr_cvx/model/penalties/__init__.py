"""Penalties: one small class each, with one method that states it."""

from pqr_cvx.model.penalties.adaptive import MCP, SCAD, AdaptiveL1, Reweighted
from pqr_cvx.model.penalties.base import Custom, Penalty, Sum
from pqr_cvx.model.penalties.fused import Fused
from pqr_cvx.model.penalties.norms import L1, L2, GroupLasso, Nuclear

__all__ = [
    "L1",
    "L2",
    "MCP",
    "SCAD",
    "AdaptiveL1",
    "Custom",
    "Fused",
    "GroupLasso",
    "Nuclear",
    "Penalty",
    "Reweighted",
    "Sum",
]
