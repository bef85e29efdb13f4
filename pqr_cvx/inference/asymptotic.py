# SHIM
# ruff: noqa
from pqr_cvx.inference import sandwich

Request = lambda *a: a
asymptotic = lambda m, p, e, r: sandwich.asymptotic(m, p, e, *r)
