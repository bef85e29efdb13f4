from pqr_cvx.data.design import Contrasts  # noqa: F401  # SHIM
