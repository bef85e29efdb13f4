"""Penalized quantile regression for panel data, declared in cvxpy."""

from importlib.metadata import version

from pqr_cvx import datasets, simulate
from pqr_cvx.data.panel import Panel
from pqr_cvx.errors import (
    CheckpointError,
    DataError,
    InferenceError,
    PenaltyError,
    PqrError,
    PqrWarning,
    SolverError,
)
from pqr_cvx.estimators.base import Estimator
from pqr_cvx.estimators.canay import Canay
from pqr_cvx.estimators.grouped import GroupedQR, GroupedResult
from pqr_cvx.estimators.instrumental import InstrumentalQR, InstrumentalResult
from pqr_cvx.estimators.interactive import InteractiveQR
from pqr_cvx.estimators.koenker import PanelQR
from pqr_cvx.estimators.least_squares import PanelLS, PooledLS
from pqr_cvx.estimators.location_scale import LocationScale, LocationScaleResult
from pqr_cvx.estimators.model_selection import ForecastChoice, select
from pqr_cvx.estimators.pooled import QuantReg
from pqr_cvx.estimators.powell import Powell
from pqr_cvx.estimators.unconditional import UnconditionalQR
from pqr_cvx.fitting.estimate import Estimate
from pqr_cvx.inference.wald import TestResult
from pqr_cvx.model.losses import Check, CustomLoss, Expectile, Loss, Smoothed, Squared
from pqr_cvx.model.penalties import (
    L1,
    L2,
    MCP,
    SCAD,
    AdaptiveL1,
    Custom,
    Fused,
    GroupLasso,
    Nuclear,
    Penalty,
    Reweighted,
)
from pqr_cvx.model.program import Variables
from pqr_cvx.report.tables import Table
from pqr_cvx.results.compare import plot, plot_coefficients, table
from pqr_cvx.results.paths import Choice, Path, Sweep
from pqr_cvx.results.result import Result
from pqr_cvx.solvers import SolverStats
from pqr_cvx.solvers.structured import compile_solver

__version__ = version("pqr_cvx")
__all__ = [
    "L1",
    "L2",
    "MCP",
    "SCAD",
    "AdaptiveL1",
    "Canay",
    "Check",
    "CheckpointError",
    "Choice",
    "Custom",
    "CustomLoss",
    "DataError",
    "Estimate",
    "Estimator",
    "Expectile",
    "ForecastChoice",
    "Fused",
    "GroupLasso",
    "GroupedQR",
    "GroupedResult",
    "InferenceError",
    "InstrumentalQR",
    "InstrumentalResult",
    "InteractiveQR",
    "LocationScale",
    "LocationScaleResult",
    "Loss",
    "Nuclear",
    "Panel",
    "PanelLS",
    "PanelQR",
    "Path",
    "Penalty",
    "PenaltyError",
    "PooledLS",
    "Powell",
    "PqrError",
    "PqrWarning",
    "QuantReg",
    "Result",
    "Reweighted",
    "Smoothed",
    "SolverError",
    "SolverStats",
    "Squared",
    "Sweep",
    "Table",
    "TestResult",
    "UnconditionalQR",
    "Variables",
    "compile_solver",
    "datasets",
    "plot",
    "plot_coefficients",
    "select",
    "simulate",
    "table",
]
