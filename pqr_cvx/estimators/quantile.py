from pqr_cvx.estimators.koenker import PanelQR  # noqa: F401  # SHIM
from pqr_cvx.estimators.pooled import QuantReg  # noqa: F401  # SHIM
