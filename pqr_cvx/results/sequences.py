from pqr_cvx.results.paths import Choice, Path, Sweep  # noqa: F401  # SHIM
