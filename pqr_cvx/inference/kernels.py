# SHIM
# ruff: noqa
from pqr_cvx.inference.sparsity import epanechnikov, silverman_bandwidth

rule_of_thumb = silverman_bandwidth
