# SHIM
# ruff: noqa
from pqr_cvx.inference.intervals import *
