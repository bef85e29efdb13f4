"""Large pooled fits, after Portnoy and Koenker (1997).

A subsample shows which rows lie far above or below the fit. Each of those two sets becomes one
row, and the small problem's answer is exact once every merged row is seen to be on its side.
"""

from collections.abc import Callable

import numpy as np

from pqr_cvx.arrays import Array

Solver = Callable[[Array, Array, Array, float], tuple[Array, float]]


def solve(X: Array, y: Array, weights: Array, tau: float, direct: Solver) -> tuple[Array, float]:
    """The coefficients and the loss at one quantile. X is (coefficients, rows)."""
    p, N = X.shape
    m = int(0.8 * np.sqrt(p) * N ** (2 / 3))
    if 5 * m > N:
        return direct(X, y, weights, tau)
    rng = np.random.default_rng(0)  # steers the work, not the answer
    pilot = np.sort(rng.choice(N, m, replace=False, shuffle=False))
    Xp = X.take(pilot, axis=1)
    beta, _ = solve(Xp, y[pilot], weights[pilot], tau, direct)
    # Rank rows by residual over the pilot's standard error there. The ridge gives a row that the
    # pilot knows nothing about, such as a rare category, a huge one.
    root = np.linalg.inv(np.linalg.cholesky(Xp @ Xp.T + 1e-8 * m * np.eye(p)))
    score = y - beta @ X
    for at in range(0, N, 8192):
        whitened = root @ X[:, at : at + 8192]
        score[at : at + 8192] /= np.sqrt(np.einsum("ij,ij->j", whitened, whitened) + 1e-300)
    half = 6 * np.sqrt(tau * (1 - tau) * p / m) / 2
    centre = np.mean(score[pilot] < 0)
    while half < 0.4:
        low, high = np.quantile(score[pilot], np.clip([centre - half, centre + half], 0, 1))
        below, above = score < low, score > high
        for _ in range(4):
            near = np.flatnonzero(~(below | above))
            sides = [weights * side for side in (below, above) if side.any()]
            totals = np.array([side.sum() for side in sides])
            beta, loss = direct(
                np.column_stack([X.take(near, axis=1), *(X @ side / side.sum() for side in sides)]),
                np.r_[y[near], [y @ side for side in sides] / totals],
                np.r_[weights[near], totals],
                tau,
            )
            residuals = y - beta @ X
            wrong = (below & (residuals > 0)) | (above & (residuals < 0))
            if not wrong.any():
                return beta, loss
            if wrong.sum() > len(near) / 4:
                break
            below, above = below & ~wrong, above & ~wrong
        half *= 2
    return direct(X, y, weights, tau)
