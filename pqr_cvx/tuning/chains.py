# SHIM
# ruff: noqa
from pqr_cvx.tuning.warm_start import fit_path

fit_all = fit_path
