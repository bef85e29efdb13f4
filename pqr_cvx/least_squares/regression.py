from pqr_cvx.least_squares.within import WithinRegression as SweptRegression  # noqa: F401  # SHIM
