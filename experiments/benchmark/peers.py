"""Against other Python packages, on the same job. One that is not installed is skipped."""

import importlib.util
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import pqr_cvx as pq
from pqr_cvx.experiments.benchmark import inputs
from pqr_cvx.experiments.benchmark.clock import Call, Timing, compared, fastest


class Job(NamedTuple):
    work: str
    ours: Call
    module: str
    theirs: Callable[..., Any]  # of that module


def _std_errors(model: Any, kind: str | None = None) -> Any:
    """A fit and its textbook standard errors, as the peers give them."""
    return model.fit().asymptotic(kind, conventional=True).std_errors


def _from_frames(n: int) -> Iterator[Job]:
    """Both sides start from the frame. Ours adds standard errors, except for random effects."""
    formula, data = inputs.synthetic(n, 10, 5)
    data["firm"] = np.random.default_rng(0).integers(n // 5, size=len(data))
    indexed, X = data.set_index(["id", "t"]), data.filter(like="x")
    full, size = formula.replace("~", "~ 1 +"), f"{10 * n:,} rows"

    def least_squares(model: Any, bar: str = "") -> Call:
        return lambda: _std_errors(model(formula + bar, data, "id", "t"), "iid")

    median = partial(
        Job,
        f"Pooled median, {size}",
        lambda: _std_errors(pq.QuantReg(formula, data)),
    )
    yield median("statsmodels.formula.api", lambda m: m.quantreg(formula, data).fit())
    yield median("pyfixest", lambda m: m.quantreg(formula, data, method="pfn"))
    yield median(
        "sklearn.linear_model",
        lambda m: m.QuantileRegressor(alpha=0, solver="highs-ipm").fit(X, data.y),
    )
    pooled = partial(Job, f"Pooled least squares, {size}", least_squares(pq.PooledLS))
    yield pooled("linearmodels", lambda m: m.PooledOLS.from_formula(full, indexed).fit())
    within = partial(Job, f"Within, {size}", least_squares(pq.PanelLS))
    yield within(
        "linearmodels", lambda m: m.PanelOLS.from_formula(f"{full} + EntityEffects", indexed).fit()
    )
    yield within("pyfixest", lambda m: m.feols(f"{formula} | id", data))
    for ways, bar in {"Two-way": "t", "Three-way": "t + firm"}.items():
        job = partial(Job, f"{ways} within, {size}", least_squares(pq.PanelLS, f"| {bar}"))
        yield job("pyfixest", lambda m, bar=bar: m.feols(f"{formula} | id + {bar}", data))
    yield Job(
        f"Random effects, {size}",
        lambda: pq.PanelLS(formula, data, "id", "t").fit(pq.L2(1)),
        "linearmodels",
        lambda m: m.RandomEffects.from_formula(full, indexed).fit(),
    )
    yield Job(
        f"Quantiles via moments, {size}",
        lambda: _std_errors(pq.LocationScale(formula, data, "id")),
        "statspai",
        lambda m: m.mmqreg(data, y="y", x=list(X), absorb="id", vce="cluster", cluster="id"),
    )


def _large(quick: bool) -> Iterator[Job]:
    """The peers start from arrays."""
    formula, data = inputs.synthetic(20_000 if quick else 1_000_000, 1, 10)
    X, y = data.filter(like="x").to_numpy(), data.y.to_numpy()
    for work, ours in {
        "from a frame": lambda: pq.QuantReg(formula, data).fit(),
        "the fit alone": pq.QuantReg(formula, data).fit,
    }.items():
        yield Job(
            f"Pooled median, {len(y):,} rows, {work}",
            ours,
            "pinball",
            lambda m: m.QuantileRegressor(method="pfn").fit(X, y),
        )

    N, p = (100, 200) if quick else (1000, 2000)
    long_formula, wide = inputs.wide(N, p)
    W, outcome = wide.drop(columns="y").to_numpy(), wide.y.to_numpy()
    model = pq.QuantReg(long_formula, wide)
    lam_max = np.abs(W.T @ np.sign(outcome - np.median(outcome))).max() / 2
    lams = np.geomspace(lam_max, lam_max / 10, 50)
    yield Job(
        f"A 50-point lasso path, {N:,} × {p:,} (the peer smooths the loss)",
        lambda: model.path(pq.L1(on="slopes"), lams),
        "quantes.linear",
        lambda m: m.high_dim(W, outcome).l1_path(0.5, lams / N, standardize=False),
    )


def rows(quick: bool) -> Iterator[Timing]:
    for jobs in (*map(_from_frames, [50] if quick else [50, 5000]), _large(quick)):
        for job in jobs:
            package = job.module.partition(".")[0]
            if importlib.util.find_spec(package) is None:
                continue
            with warnings.catch_warnings(action="ignore"):
                peer, _ = fastest(partial(job.theirs, importlib.import_module(job.module)), 5, 5)
            ours, _ = fastest(job.ours, 5)
            row = compared(job.work, ours, peer)
            del row["gap"]
            yield {"work": job.work, "package": package} | row
