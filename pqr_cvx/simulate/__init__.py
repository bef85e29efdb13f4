"""Monte Carlo studies: data generators that know the truth, and one runner."""

from pqr_cvx.simulate.designs import CanayDesign, Design
from pqr_cvx.simulate.koenker import koenker_designs, koenker_estimators, koenker_quartiles
from pqr_cvx.simulate.runner import run
from pqr_cvx.simulate.simulation import Simulation, load, versions

__all__ = [
    "CanayDesign",
    "Design",
    "Simulation",
    "koenker_designs",
    "koenker_estimators",
    "koenker_quartiles",
    "load",
    "run",
    "versions",
]
