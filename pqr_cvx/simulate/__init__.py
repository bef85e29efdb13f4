"""Monte Carlo studies: designs with known coefficients, and a runner that scores estimators."""

from pqr_cvx.simulate.checkpoint import load, versions
from pqr_cvx.simulate.designs import CanayDesign, Design, InteractiveDesign, frame
from pqr_cvx.simulate.koenker import koenker_designs, koenker_estimators, koenker_quartiles
from pqr_cvx.simulate.runner import run
from pqr_cvx.simulate.scores import Simulation

__all__ = [
    "CanayDesign",
    "Design",
    "InteractiveDesign",
    "Simulation",
    "frame",
    "koenker_designs",
    "koenker_estimators",
    "koenker_quartiles",
    "load",
    "run",
    "versions",
]
