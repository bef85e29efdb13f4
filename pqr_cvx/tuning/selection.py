# SHIM
# ruff: noqa
from pqr_cvx.tuning.select import *
