"""Data-generating processes. A design has ``draw(seed)``, for a frame, and ``truth(quantile)``."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Protocol

import numpy as np
import pandas as pd
from scipy import special

from pqr_cvx import validation
from pqr_cvx.arrays import Array
from pqr_cvx.errors import DataError

Seed = int | np.random.Generator
# Each distribution's quantile function, which gives the true slopes and transforms the copula.
DISTRIBUTIONS = {
    "normal": special.ndtri,
    "t3": lambda p: special.stdtrit(3, p),
    "chi2": lambda p: special.chdtri(3, 1 - p),
}


class DataGenerator(Protocol):
    def draw(self, seed: Seed = 0) -> pd.DataFrame: ...

    def truth(self, quantile: float) -> dict[str, float]: ...


def _iid(distribution: str, rng: np.random.Generator, size: Any) -> Array:
    if distribution == "normal":
        return rng.standard_normal(size)
    return rng.standard_t(3, size) if distribution == "t3" else rng.chisquare(3, size)


def frame(y: Array, **columns: Any) -> pd.DataFrame:
    """A long frame with ``id`` and ``t``, for a design of your own.

    Parameters
    ----------
    y : array
        The outcome, as individuals by periods.
    **columns : array
        Further columns, each of which broadcasts to the shape of y.

    Examples
    --------
    >>> import numpy as np
    >>> pq.simulate.frame(np.zeros((2, 3)), effect=[[5], [7]]).effect.tolist()
    [5, 5, 5, 7, 7, 7]
    """
    n, T = y.shape
    arrays = {"id": np.arange(n)[:, None], "t": np.arange(T), "y": y, **columns}
    flat = [np.full((n, T), values).ravel() for values in arrays.values()]
    table = pd.DataFrame(dict(enumerate(flat)), copy=False)
    table.columns = _column_index(*arrays).view()
    return table


@lru_cache
def _column_index(*names: str) -> pd.Index:
    """Building this takes as long as drawing a small sample does."""
    return pd.Index(names)


@dataclass(frozen=True)
class Design:
    r"""Koenker's two simulation designs, and their variations. g and v are standard normal.

    .. math::

        \text{location: } & y = α_i + β x + u, \quad x = ρ α_i + g_i + v \\
        \text{scale: } & y = α_i + β x + (1 + γ x) u, \quad x \sim χ^2_3

    Parameters
    ----------
    n, T : int
        The numbers of individuals and periods.
    model : {"location", "scale"}
        The equation above.
    errors : {"normal", "t3", "chi2"}
        The distribution of u. "chi2" is χ²₃, not centred.
    effects : str, optional
        The distribution of α: by default that of u, or any of those three, "sparse" (one in ten is
        N(0, 10), the rest zero) or "grouped" (1, 2 and 3 in equal shares).
    serial : float
        The AR(1) coefficient of a Gaussian copula for u, whose marginal distribution is unchanged.
    rho, beta, gamma : float
        ρ, β and γ above. A nonzero ρ correlates the effects with x.
    invariant : bool
        Whether to add a time-invariant regressor z ~ N(0, 1), with a coefficient of one.

    References
    ----------
    Koenker (2004), Quantile regression for longitudinal data, *J. Multivariate Analysis* 91.

    Examples
    --------
    >>> design = pq.simulate.Design(model="scale", errors="chi2")
    >>> design.draw(seed=1).shape, round(design.truth(0.5)["x"], 4)
    ((250, 5), 0.2366)
    """

    n: int = 50
    T: int = 5
    model: str = "location"
    errors: str = "normal"
    effects: str | None = None
    serial: float = 0.0
    rho: float = 0.0
    beta: float = 0.0
    gamma: float = 0.1
    invariant: bool = False

    def __post_init__(self) -> None:
        validation.count("n", self.n)
        validation.count("T", self.T)
        validation.choice("model", self.model, ["location", "scale"])
        validation.choice("errors", self.errors, list(DISTRIBUTIONS))
        validation.choice("effects", self.effects, [None, *DISTRIBUTIONS, "sparse", "grouped"])
        for name in ("serial", "rho", "beta", "gamma"):
            validation.numbers(name, getattr(self, name))
        if not -1 < self.serial < 1 or self.gamma < 0:
            raise DataError("serial must lie strictly between -1 and 1, and gamma be zero or more.")
        stray_rho = self.model == "scale" and self.rho != 0
        stray_gamma = self.model == "location" and self.gamma != Design.gamma
        if stray_rho or stray_gamma:
            raise DataError('rho belongs to model="location", and gamma to model="scale".')

    def draw(self, seed: Seed = 0) -> pd.DataFrame:
        """One sample, with ``id``, ``t``, ``y``, ``x``, the true ``effect``, and any ``z``."""
        rng, n, T = np.random.default_rng(seed), self.n, self.T
        alpha, u = self._effects(rng)[:, None], self._errors(rng)
        if self.model == "location":
            x = self.rho * alpha + rng.standard_normal((n, 1)) + rng.standard_normal((n, T))
        else:
            x = rng.chisquare(3, (n, T))
            u *= 1 + self.gamma * x
        extra = {"z": rng.standard_normal((n, 1))} if self.invariant else {}
        return frame(y=alpha + self.beta * x + extra.get("z", 0) + u, x=x, effect=alpha, **extra)

    def truth(self, quantile: float) -> dict[str, float]:
        """The true slopes at a quantile."""
        slope = float(self.beta)
        if self.model == "scale":
            slope += self.gamma * float(DISTRIBUTIONS[self.errors](quantile))
        return {"x": slope, "z": 1.0} if self.invariant else {"x": slope}

    def _effects(self, rng: np.random.Generator) -> Array:
        if self.effects == "grouped":
            return 1.0 + 3 * np.arange(self.n) // self.n
        if self.effects == "sparse":
            return np.sqrt(10) * rng.standard_normal(self.n) * (np.arange(self.n) % 10 == 0)
        return _iid(self.effects or self.errors, rng, self.n)

    def _errors(self, rng: np.random.Generator) -> Array:
        if not self.serial:
            return _iid(self.errors, rng, (self.n, self.T))
        e = rng.standard_normal((self.n, self.T))
        for t in range(1, self.T):
            e[:, t] = self.serial * e[:, t - 1] + np.sqrt(1 - self.serial**2) * e[:, t]
        return e if self.errors == "normal" else DISTRIBUTIONS[self.errors](special.ndtr(e))


@dataclass(frozen=True)
class CanayDesign:
    r"""Canay's model 1, for ``n`` individuals and ``T`` periods.

    .. math:: y = (e - 1) + e x + α, \qquad α_i = 2 \Big(\sum_t x_{it} + η_i\Big) - T

    Here x ~ U(0, 1), e ~ N(2, 1) and η ~ N(0, 1).

    References
    ----------
    Canay (2011), A simple approach to quantile regression for panel data, *Econometrics J.* 14.

    Examples
    --------
    >>> round(pq.simulate.CanayDesign().truth(0.25)["x"], 4)
    1.3255
    """

    n: int = 100
    T: int = 5

    def __post_init__(self) -> None:
        validation.count("n", self.n)
        validation.count("T", self.T)

    def draw(self, seed: Seed = 0) -> pd.DataFrame:
        """One sample."""
        rng = np.random.default_rng(seed)
        x, e = rng.random((self.n, self.T)), rng.normal(2, 1, (self.n, self.T))
        alpha = 2 * (x.sum(axis=1, keepdims=True) + rng.standard_normal((self.n, 1))) - self.T
        return frame(y=e - 1 + e * x + alpha, x=x, effect=alpha)

    def truth(self, quantile: float) -> dict[str, float]:
        """The true slope at a quantile."""
        return {"x": 2 + float(special.ndtri(quantile))}


@dataclass(frozen=True)
class InteractiveDesign:
    r"""Interactive effects that correlate with x, for ``n`` individuals and ``T`` periods.

    .. math:: y = x + L + u, \qquad x = L / 2 + v, \qquad L_{it} = a_i'f_t

    The ``rank`` loadings in a, the factors in f, u and v are independent and N(0, 1).

    Examples
    --------
    >>> pq.simulate.InteractiveDesign().truth(0.5)
    {'x': 1.0, 'rank': 2.0}
    """

    n: int = 60
    T: int = 40
    rank: int = 2

    def __post_init__(self) -> None:
        validation.count("rank", self.rank, 0)
        validation.count("n", self.n, max(self.rank, 1))
        validation.count("T", self.T, max(self.rank, 1))

    def draw(self, seed: Seed = 0) -> pd.DataFrame:
        """One sample, with the true L in the column ``effect: id:t``."""
        rng, n, T = np.random.default_rng(seed), self.n, self.T
        L = rng.standard_normal((n, self.rank)) @ rng.standard_normal((self.rank, T))
        x = L / 2 + rng.standard_normal((n, T))
        return frame(y=x + L + rng.standard_normal((n, T)), x=x, **{"effect: id:t": L})

    def truth(self, quantile: float) -> dict[str, float]:
        """The true slope, and the rank of L."""
        return {"x": 1.0, "rank": float(self.rank)}
