"""The bias and MSE of Canay's (2011) two-step estimator, on his model 1."""

import pandas as pd

import pqr_cvx as pq
from pqr_cvx.experiments.study import Study, failure_note, published

QUANTILE = 0.25
HEADINGS = {
    "T": "T",
    "relative_bias": "Relative bias",
    "relative_bias_se": "(s.e.)",
    "published_relative_bias": "Published bias",
    "mse": "MSE",
    "mse_se": "(s.e. of MSE)",
    "published_mse": "Published MSE",
}


def _two_step(data: pd.DataFrame) -> pq.Result:
    return pq.Canay("y ~ x", data, "id", "t", quantiles=QUANTILE).fit()


def run(study: Study) -> None:
    reps, periods = study.replications(5000, 100), (5, 10, 20)
    designs = {f"T={T}": pq.simulate.CanayDesign(n=100, T=T) for T in periods}
    simulation = study.simulate("table", designs, {"Canay": _two_step}, reps)
    summary = simulation.summary()
    table = pd.DataFrame(
        {
            "T": periods,
            "relative_bias": summary.bias / summary.truth,
            "relative_bias_se": summary.bias_se / summary.truth,
            "mse": summary.rmse**2,
            "mse_se": 2 * summary.rmse * summary.rmse_se,
        }
    ).merge(published(__file__), on="T")
    shown = table[list(HEADINGS)].rename(columns=HEADINGS)
    note = f"n = 100, τ = {QUANTILE}, {reps:,} replications, with Monte Carlo standard errors."
    study.save_table("table", table, pq.Table.from_frame(shown, notes=[note]))
    bias_gap = (table.relative_bias - table.published_relative_bias).abs().max()
    scaled = ", ".join(f"{value:.2f}" for value in table.relative_bias * table["T"])
    study.save_report(
        "Canay's two-step estimator",
        [
            f"Model 1 of Canay (2011), whose true slope is {summary.truth.max():.4f}. {note} "
            f"{failure_note(simulation)} The published values are quoted at second hand.",
            shown,
            f"The relative biases are within {bias_gap:.4f} of the published ones, and the MSEs "
            f"within {(table.mse / table.published_mse - 1).abs().max():.1%}. T times the relative "
            f"bias, which is constant for a bias of order 1/T, is {scaled}.",
        ],
    )
