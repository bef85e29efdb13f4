"""The union wage premium of L'Hour, Paul-Delvaux and Saleille (2015): two tables, five figures."""

from dataclasses import replace

import numpy as np
import pandas as pd

import pqr_cvx as pq
from pqr_cvx.experiments.study import Study
from pqr_cvx.experiments.wages import figures, tables
from pqr_cvx.experiments.wages.figures import COLUMNS, REFERENCE
from pqr_cvx.experiments.wages.model import (
    FORMULA,
    LABELS,
    PENALTY,
    QUARTILE_TAUS,
    TIME_INVARIANT,
    TIME_VARYING,
    quartile_model,
)

HEADINGS = {
    "term": "Term",
    "quantile": "τ",
    "estimator": "Estimator",
    "estimate": "Ours",
    "published": "Published",
    "published_std_error": "Published s.e.",
    "rqpd_std_error": "s.e., rqpd's bootstrap",
    "std_error": "Our s.e.",
}


def run(study: Study) -> None:
    data, reps = pq.datasets.wagepan(), study.replications(499, 40)
    panel_model = quartile_model(data)
    fit = panel_model.fit(PENALTY)
    table1, table2 = tables.table1(study, data, fit, reps), tables.table2(study, data)
    path = figures.premium_by_lambda(study, panel_model)
    sweep = figures.premium_by_weight(study, panel_model)
    mean_wages = data.groupby("nr").lwage.mean()
    figures.wage_distribution(study, mean_wages)
    bins = figures.effect_distribution(study, fit)
    study.save_report(
        "The union wage premium",
        [
            f"L'Hour, Paul-Delvaux and Saleille (2015), on Vella and Verbeek's {fit.n_entities} "
            f"men and {fit.nobs:,} rows. The paper's tables omit controls, and its λ is on rqpd's "
            f"scale, twice that of its own equation: its λ = 1 is `{PENALTY!r}`. The model is",
            f"    {FORMULA}",
            "## Table 1",
            f"The objective is {fit.objective:.5f}. {_agreement(table1, 'quantile')} Black is not "
            f"unique at the optimum, so solvers may differ on it. Each bootstrap has {reps} draws.",
            _shown(table1.astype({"quantile": str})),
            "## Table 2",
            f"{_agreement(table2, 'estimator')} Health at the median is not unique.",
            _shown(table2),
            "## Figures",
            f"Figure 1 is {_distance(path)}. Figure 3, whose fits are also Figure 2's, is "
            f"{_distance(sweep)}. The median in Figure 4 is {mean_wages.median():.4f}.",
            *(f"![Figure {k}](figure{k}.png)" for k in range(1, 6)),
            "## Three errors in the paper",
            _swapped_legend(path, table2),
            _zero_effects(fit, bins),
            _narrow_errors(table1),
            "## Does the penalty bias the slopes?",
            "A Hausman-type test against fixed effects, at the three quartiles jointly, on "
            f"{reps} bootstrap draws.",
            *(_shrinkage_test(study, fit, terms, reps) for terms in (["union"], TIME_VARYING)),
            "## Choosing λ",
            "The paper sets λ arbitrarily. None of these rules guards against shrinkage bias.",
            _choices(study, panel_model),
        ],
    )


def _shown(table: pd.DataFrame) -> pd.DataFrame:
    columns = [column for column in HEADINGS if column in table]
    return table.assign(term=table.term.map(LABELS))[columns].rename(columns=HEADINGS)


def _agreement(table: pd.DataFrame, column: str) -> str:
    off = table[(table.estimate.round(4) - table.published).abs() > 1e-9]
    text = f"{len(table) - len(off)} of {len(table)} printed coefficients agree to four decimals"
    names = "; ".join(
        f"{LABELS[row.term]} ({row[column]}), {row.estimate:.6f} against {row.published:.4f}"
        for _, row in off.iterrows()
    )
    return f"{text}. Different: {names}." if names else f"{text}."


def _distance(frame: pd.DataFrame) -> str:
    gaps = np.abs(frame[COLUMNS].to_numpy() - frame[REFERENCE].to_numpy())
    return f"within {np.nanmax(gaps):.1e} of {np.isfinite(gaps).sum()} reference points"


def _swapped_legend(path: pd.DataFrame, table2: pd.DataFrame) -> str:
    end = path.iloc[-1]
    pooled = table2.set_index(["estimator", "term"]).estimate["median", "union"]
    return (
        "1. **Figure 1's legend swaps τ = 0.5 and τ = 0.75.** At a large λ every effect is zero, "
        f"so the median's line must end at Table 2's pooled {pooled:.4f}. Our lines end at "
        f"{end.q25:.4f}, {end.q50:.4f} and {end.q75:.4f} for τ = 0.25, 0.5 and 0.75. The paper "
        "labels the highest as the median, and calls that result surprising."
    )


def _zero_effects(fit: pq.Result, bins: pd.DataFrame) -> str:
    tallest = bins.iloc[bins["count"].argmax()]
    return (
        "2. **The paper's 80 or so effects at zero are a bar of its histogram.** The tallest bar "
        f"of Figure 5, ({tallest.lower:g}, {tallest.upper:g}], holds {tallest['count']:.0f} men. "
        f"This fit has {fit.zero_effects} effects at zero, a count that varies with the solver "
        "because the optimum is not unique."
    )


def _narrow_errors(table1: pd.DataFrame) -> str:
    ratios = table1[["rqpd_std_error", "std_error"]].div(table1.published_std_error, axis=0)
    return (
        "3. **Table 1's standard errors leave the penalty out of the resampling.** rqpd's "
        "bootstrap weights each man's loss and not his term of the penalty. It gives "
        f"{ratios.rqpd_std_error.median():.2f} times the published standard errors (the median "
        "ratio). Resampling both gives "
        f"{ratios.std_error[table1.term.isin(TIME_VARYING)].median():.2f} times them for "
        f"time-varying regressors, and "
        f"{ratios.std_error[table1.term.isin(TIME_INVARIANT)].median():.2f} times for "
        "time-invariant ones."
    )


def _shrinkage_test(study: Study, fit: pq.Result, terms: list[str], reps: int) -> str:
    subject = ", ".join(LABELS[term] for term in terms)
    try:
        test = fit.test_shrinkage_bias(terms, reps=reps, seed=study.seed, n_jobs=study.n_jobs)
    except pq.InferenceError as error:  # a small --reps should not cost the tables and figures
        return f"- {subject}: not tested. {error}"
    return f"- {subject}. {replace(test, estimates=None)!r}."


def _choices(study: Study, model: pq.PanelQR) -> pd.DataFrame:
    rows = []
    for rule in ("lamarche", "cv", "bic"):
        # Lamarche's rule is a formula, with no grid to thin.
        lams = [0, *2.0 ** np.arange(-3, 3)] if study.quick and rule != "lamarche" else None
        choice = model.select(pq.L1(), rule, lams=lams, seed=study.seed, n_jobs=study.n_jobs)
        union = choice.fit.params.loc["union"]
        rows.append([rule, choice.lam, 2 * choice.lam, choice.fit.zero_effects, *union])
    union_columns = [f"Union, τ = {tau}" for tau in QUARTILE_TAUS]
    return pd.DataFrame(rows, columns=["Rule", "λ", "Paper's λ", "Zero effects", *union_columns])
