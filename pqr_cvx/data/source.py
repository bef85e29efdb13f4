from pqr_cvx.data.panel import Factor, Source  # noqa: F401  # SHIM
