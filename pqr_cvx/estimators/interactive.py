"""Quantile regression with interactive effects (Belloni, Chen, Madrid Padilla and Wang 2023).

It uses only what any subclass of ``pq.Estimator`` can use.
"""

from typing import Any

import numpy as np
import pandas as pd

from pqr_cvx import validation
from pqr_cvx.arrays import Array
from pqr_cvx.data.panel import Panel
from pqr_cvx.errors import DataError
from pqr_cvx.estimators.base import Effects, Estimator
from pqr_cvx.fitting.estimate import Estimate
from pqr_cvx.model.penalties import Nuclear


class InteractiveQR(Estimator):
    r"""Quantiles with interactive effects L, a low-rank matrix of individuals by periods.

    .. math:: \min_{α, β, L} \sum_{it} ρ_τ(y_{it} - α_i - x_{it}'β - L_{it}) + λ \|L\|_*

    1. Solve this convex relaxation.
    2. Choose the rank by Gavish and Donoho's (2014) threshold on the singular values.
    3. Refit with no penalty, with free slopes on L's leading singular vectors.

    Step 3 removes the shrinkage bias. It is a Gauss-Newton step for the model of that rank. Each
    quantile is fitted by itself, and ``fit.extras`` has its "rank", "loadings" and "factors".

    Parameters
    ----------
    rank : int, optional
        The number of factors, which skips step 2.
    lam : float, optional
        λ. The default is our rule: 0.8 of the spectral norm of the check loss's scores, which is
        about 0.8 √(τ(1-τ)) (√n + √T).
    steps : int
        How many times step 3 is taken.

    References
    ----------
    Belloni, Chen, Madrid Padilla and Wang (2023), *Annals of Statistics* 51, 96-121.

    Examples
    --------
    >>> data = pq.simulate.InteractiveDesign(n=40, T=25).draw(seed=1)
    >>> pq.InteractiveQR("y ~ x", data, "id", "t").fit().extras["rank"]
    2
    """

    name = "Interactive-effects quantile regression"

    effects: Effects = "by_quantile"
    rank: int | None = None
    lam: float | None = None
    steps: int = 3

    def __post_init__(self, data: Any) -> None:
        if self.loss or self.quantile_weights is not None or self.effects == "shared":
            raise DataError(
                "InteractiveQR fits each quantile by itself under the check loss, so it takes no "
                "loss=, quantile_weights= or shared effects."
            )
        validation.count("rank", 0 if self.rank is None else self.rank, 0)
        validation.count("steps", self.steps)
        if self.lam == 0:
            raise DataError("lam must be positive: with no penalty, L fits every row exactly.")
        super().__post_init__(data)

    def estimate(self, panel: Panel) -> Estimate:
        """The three steps, at each quantile."""
        fits = {tau: self._at(panel, tau) for tau in self.loss.quantiles.tolist()}
        extras = pd.DataFrame([fit.extras for fit in fits.values()], list(fits)).astype(object)
        return Estimate(
            np.hstack([fit.params for fit in fits.values()]),
            fitted=np.hstack([fit.fitted(panel) for fit in fits.values()]),
            extras=(extras if len(fits) > 1 else extras.iloc[0]).to_dict(),
            solution=[*fits.values()][-1].solution,
        )

    def _at(self, panel: Panel, tau: float) -> Estimate:
        i, (t, _) = panel.entity, pd.factorize(panel.period, sort=True)
        n, T = i.max() + 1, t.max() + 1

        # 1. The convex relaxation.
        score_sd = np.sqrt(tau * (1 - tau) * (panel.weights**2).sum() / (n * T))
        lam = 0.8 * score_sd * (np.sqrt(n) + np.sqrt(T)) if self.lam is None else self.lam
        cells = panel.with_block("low rank", (i, t))
        fit = self.solve(cells, Nuclear(lam, on="low rank"), quantiles=tau)
        L = fit.matrix("low rank", cells).to_numpy(copy=True)

        # 2. The rank, from L with its shrinkage undone by adding the winsorised residuals.
        residuals, used = fit.residuals(cells)[:, 0], panel.weights > 0
        residuals = residuals.clip(*np.quantile(residuals[used], [0.05, 0.95]))
        L[i, t] += panel.within(residuals) * used
        rank = _rank(L) if self.rank is None else self.rank
        if 2 * rank >= min(n, T):
            raise DataError(f"A rank of {rank} is too high for {n} individuals and {T} periods.")

        # 3. Near L, a matrix of that rank is a f' + (new loadings) f' + a (new factors)'.
        for _ in range(self.steps):
            a, f = _leading_singular_vectors(L, rank)
            linear = panel
            for r in range(rank):
                linear = linear.with_block(f"loading {r}", i, slope=f[t, r])
                linear = linear.with_block(f"factor {r}", t, slope=a[i, r])
            fit, L = self.solve(linear, quantiles=tau), np.zeros((n, T))
            for r in range(rank):
                L += fit.blocks[f"loading {r}"] * f[:, r] + a[:, [r]] * fit.blocks[f"factor {r}"].T

        _, f = _leading_singular_vectors(L, rank)
        factors = pd.DataFrame(f * np.sqrt(T), panel.periods[np.unique(panel.period)])
        loadings = pd.DataFrame(L @ f / np.sqrt(T), panel.entities)
        extras = {"rank": rank, "loadings": loadings, "factors": factors}
        return Estimate(
            fit.reported, fitted=fit.fitted(linear), extras=extras, solution=fit.solution
        )


def _leading_singular_vectors(matrix: Array, rank: int) -> tuple[Array, Array]:
    left, _, right = np.linalg.svd(matrix, full_matrices=False)
    return left[:, :rank], right[:rank].T


def _rank(matrix: Array) -> int:
    """How many singular values pass Gavish and Donoho's threshold for an unknown noise level."""
    values, aspect = np.linalg.svd(matrix, compute_uv=False), min(matrix.shape) / max(matrix.shape)
    threshold = np.polyval([0.56, -0.95, 1.82, 1.43], aspect) * np.median(values)
    return min(int((values > threshold).sum()), (len(values) - 1) // 3)
