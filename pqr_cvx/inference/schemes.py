# SHIM
# ruff: noqa
from pqr_cvx.inference.resampling import *
