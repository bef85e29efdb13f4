"""The wage study's two tables, beside the published ones."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

import pqr_cvx as pq
from pqr_cvx.experiments.study import Study, published
from pqr_cvx.experiments.wages.model import (
    FORMULA,
    LABELS,
    PENALTY,
    QUARTILE_TAUS,
    WITHIN_FORMULA,
    quartile_model,
)


@dataclass(frozen=True)
class _ExponentialWeights:
    """A design whose samples are the wage data with one Exp(1) weight for each man."""

    data: pd.DataFrame

    def draw(self, seed: int | np.random.Generator = 0) -> pd.DataFrame:
        man, men = pd.factorize(self.data.nr)
        weights = np.random.default_rng(seed).exponential(size=len(men))
        return self.data.assign(weight=weights[man])

    def truth(self, quantile: float) -> dict[str, float]:
        """The terms to record. Their true values are unknown."""
        return dict.fromkeys(LABELS, np.nan)


def _weighted_fit(data: pd.DataFrame) -> pq.Result:
    return quartile_model(data, weights="weight").fit(PENALTY)


def loss_only_std_errors(study: Study, data: pd.DataFrame, reps: int) -> pd.DataFrame:
    """rqpd's bootstrap, which weights each man's loss and not his term of the penalty.

    Its standard errors are too small, so the library does not offer it. It explains Table 1.
    """
    design, estimators = _ExponentialWeights(data), {"rqpd": _weighted_fit}
    draws = pq.simulate.run(design, estimators, reps, seed=study.seed, n_jobs=study.n_jobs)
    return draws.summary()[["term", "quantile", "sd"]].rename(columns={"sd": "rqpd_std_error"})


def table1(study: Study, data: pd.DataFrame, fit: pq.Result, reps: int) -> pd.DataFrame:
    """The printed coefficients, with standard errors from our bootstrap and from rqpd's."""
    ours = fit.bootstrap(reps, seed=study.seed, n_jobs=study.n_jobs, conventional=True)
    frame = ours.tidy()[["term", "quantile", "estimate", "std_error"]]
    frame = frame.merge(loss_only_std_errors(study, data, reps), on=["term", "quantile"])
    frame = frame.merge(published(__file__, "table1"), on=["term", "quantile"])
    body = []
    for term, rows in frame.groupby("term", sort=False):
        body += [
            [LABELS[term], *_cells([*rows.estimate, *rows.published])],
            ["", *_cells([*rows.rqpd_std_error, *rows.published_std_error], "({})")],
            ["", *_cells(rows.std_error.tolist(), "[{}]"), "", "", ""],
        ]
    latex = pq.Table(
        header=[
            ["", *["Reproduced"] * 3, *["Published"] * 3],
            ["", *[f"τ = {tau}" for tau in QUARTILE_TAUS] * 2],
        ],
        body=body,
        notes=[
            f"{PENALTY!r}, the paper's λ = {2 * PENALTY.lam:g}. Objective {fit.objective:.5f}. "
            "Controls for hours, the North East, industry and occupation are not shown. "
            "Parentheses: rqpd's bootstrap, which weights the loss only. Brackets: the bootstrap "
            f"by individual. {reps} draws each, of which {ours.failed_draws} failed."
        ],
    )
    study.save_table("table1", frame, latex)
    return frame


def table2(study: Study, data: pd.DataFrame) -> pd.DataFrame:
    """The within estimator and the pooled median, with the paper's kinds of standard error."""
    within = pq.PanelLS(WITHIN_FORMULA, data, "nr", "year").fit()
    within = within.asymptotic("iid", conventional=True)
    median = pq.QuantReg(FORMULA, data).fit().asymptotic("nid", conventional=True)
    fits = {"within": within, "median": median}
    frame = pd.concat(fit.tidy().assign(estimator=name) for name, fit in fits.items())
    frame = frame[["estimator", "term", "estimate", "std_error"]]
    frame = frame.merge(published(__file__, "table2"))
    wide, body = frame.pivot(index="term", columns="estimator"), []
    for term, label in LABELS.items():
        above, below = (
            [wide.loc[term, (column, name)] for column in columns for name in fits]
            for columns in (("estimate", "published"), ("std_error", "published_std_error"))
        )
        body += [[label, *_cells(above)], ["", *_cells(below, "({})")]]
    latex = pq.Table(
        header=[["", *["Reproduced"] * 2, *["Published"] * 2], ["", *["Within", "Median"] * 2]],
        body=body,
        notes=["Standard errors in parentheses: iid for within, nid for the pooled median."],
    )
    study.save_table("table2", frame, latex)
    return frame


def _cells(values: list[float], form: str = "{}") -> list[str]:
    return ["" if np.isnan(value) else form.format(f"{value:.4f}") for value in values]
