from pqr_cvx.data.scaling import sums_of_squares  # noqa: F401  # SHIM
