"""The wage study's two tables, beside the published ones."""

from functools import partial

import numpy as np
import pandas as pd

import pqr_cvx as pq
from pqr_cvx import parallel
from pqr_cvx.experiments.study import Study, published
from pqr_cvx.experiments.wages.model import (
    FORMULA,
    LABELS,
    PENALTY,
    QUARTILE_TAUS,
    WITHIN_FORMULA,
    quartile_model,
)


def _loss_only_draw(data: pd.DataFrame, seed: int, number: int) -> np.ndarray:
    man, men = pd.factorize(data.nr)
    weighted = data.assign(weight=parallel.generator(seed, number).exponential(size=len(men))[man])
    fit = quartile_model(weighted, weights="weight").fit(PENALTY)
    return fit.params.to_numpy().ravel()


def loss_only_std_errors(study: Study, data: pd.DataFrame, reps: int) -> np.ndarray:
    """rqpd's bootstrap: one Exp(1) weight for each man on the loss, and none on the penalty.

    It is too narrow, so the library does not offer it. It is here to explain Table 1.
    """
    draw = partial(_loss_only_draw, data, study.seed)
    done = list(parallel.run(draw, range(reps), study.n_jobs, "rqpd's bootstrap"))
    return np.std(done, axis=0, ddof=1)


def table1(study: Study, data: pd.DataFrame, fit: pq.Result, reps: int) -> pd.DataFrame:
    """The printed coefficients, with standard errors from our bootstrap and from rqpd's."""
    ours = fit.bootstrap(reps, seed=study.seed, n_jobs=study.n_jobs)
    frame = ours.tidy()[["term", "quantile", "estimate", "std_error"]]
    frame = frame.assign(rqpd_std_error=loss_only_std_errors(study, data, reps))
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
    within = pq.PanelLS(WITHIN_FORMULA, data, "nr", "year").fit().asymptotic("iid")
    median = pq.QuantReg(FORMULA, data).fit().asymptotic("nid")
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
