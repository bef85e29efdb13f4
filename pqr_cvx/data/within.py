"""The within regression in closed form, where an estimator needs it as a first step."""

import numpy as np

from pqr_cvx.arrays import Array
from pqr_cvx.data.panel import Panel


def within_regression(panel: Panel) -> tuple[Array, Array]:
    """The effects α_i = mean over t of (y_it - x_it'b), centred on zero, and the residuals."""
    root, Z = np.sqrt(panel.weights), np.delete(panel.design, [0, *panel.absorbed[0]], axis=1)
    b = np.linalg.lstsq(root[:, None] * panel.within(Z), root * panel.within(panel.y))[0]
    rest = panel.y - Z @ b
    return panel.means(rest) - np.average(rest, weights=panel.weights), panel.within(rest)
