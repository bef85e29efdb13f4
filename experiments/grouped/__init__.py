"""The grouped-effects simulation of Gu and Volgushev (2019)."""

import numpy as np
import pandas as pd

import pqr_cvx as pq
from pqr_cvx.experiments.study import Study, failure_note, published

SLOPE = 1.0
STATISTICS = {
    "three_groups": "P(3 groups)",
    "rmse_grouped": "Slope RMSE, grouped",
    "rmse_fixed_effects": "Slope RMSE, fixed effects",
    "coverage": "Coverage of the refit",
}


def _scores(data: pd.DataFrame) -> dict[str, float]:
    """One sample's contribution to each statistic: an indicator, or a squared error for an RMSE."""
    grouped = pq.GroupedQR("y ~ x", data, "id", "t").fit()
    free = pq.PanelQR("y ~ x", data, "id", "t").fit()
    # The paper's interval takes the groups as known, which the library's bootstrap does not.
    known = pq.QuantReg("y ~ x + C(group)", data.assign(group=data.id.map(grouped.groups)))
    refit = known.fit().asymptotic("nid", conventional=True).tidy().query("term == 'x'").iloc[0]
    return {
        "three_groups": grouped.n_groups == 3,
        "rmse_grouped": (grouped.params[0.5]["x"] - SLOPE) ** 2,
        "rmse_fixed_effects": (free.params[0.5]["x"] - SLOPE) ** 2,
        "coverage": refit.conf_low <= SLOPE <= refit.conf_high,
    }


def run(study: Study) -> None:
    reps = study.replications(200, 10)
    designs = {
        str(T): pq.simulate.Design(n=60, T=T, effects="grouped", beta=SLOPE) for T in (15, 30, 60)
    }
    simulation = study.simulate("table", designs, {"scores": _scores}, reps)
    summary = simulation.summary().dropna(subset="term")
    mean, squared = summary["mean"], summary.term.str.startswith("rmse")
    theirs = published(__file__).melt("T", var_name="statistic", value_name="published")
    table = pd.DataFrame(
        {
            "T": summary.design.astype(int),
            "statistic": summary.term,
            "ours": mean.mask(squared, np.sqrt(mean)),
            "ours_se": summary.mean_se / (2 * np.sqrt(mean)).where(squared, 1),
        }
    ).merge(theirs, on=["T", "statistic"])
    shown = table.assign(statistic=table.statistic.map(STATISTICS)).round(3)
    shown = shown.set_axis(["T", "Statistic", "Ours", "(s.e.)", "Published"], axis=1)
    note = f"n = 60, τ = 0.5, {reps:,} replications, with Monte Carlo standard errors."
    study.save_table("table", table, pq.Table.from_frame(shown, 3, notes=[note]))
    study.save_report(
        "Grouped effects",
        [
            "Gu and Volgushev (2019): effects of 1, 2 and 3 in equal shares, independent of x, "
            f"with normal errors. {note} {failure_note(simulation)}",
            shown,
            _verdict(table, reps),
            "Our search adapts theirs. Its grid of λ follows the units of y, "
            "a first-step effect that is an interval is taken at its midpoint, and exactly fitted "
            "rows are left out of the criterion's sparsity estimate. Coverage is that of the "
            'refit\'s 95% "nid" interval, which takes the groups as known.',
        ],
        digits=3,
    )


def _verdict(table: pd.DataFrame, reps: int) -> str:
    # A share of exactly one has a standard error of zero, so shares take the published one's.
    binomial = np.sqrt(table.published * (1 - table.published) / reps)
    std_error = table.ours_se.where(table.statistic.str.startswith("rmse"), binomial)
    far = table[
        (table.ours - table.published).abs() > 2 * std_error + 5e-4
    ]  # printed to 3 decimals
    cells = "; ".join(
        f"{STATISTICS[row.statistic]} at T = {row['T']} ({row.ours:.3f} against "
        f"{row.published:.3f})"
        for _, row in far.iterrows()
    )
    text = f"{len(table) - len(far)} of {len(table)} values are within two of our standard errors"
    text += " of the published ones."
    return f"{text} Outside: {cells}." if cells else text
