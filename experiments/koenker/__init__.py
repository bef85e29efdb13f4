"""The Monte Carlo tables of Koenker (2004, section 4), and how shrinkage varies with λ and T."""

import pandas as pd

import pqr_cvx as pq
from pqr_cvx.experiments.koenker import figures
from pqr_cvx.experiments.study import Study, failure_note, published

PUBLISHED_REPS = 400
TOLERANCE = 0.15
MOST_FIGURE_REPS = 200  # the figure has more cells than the tables, and needs less precision
HEAVY_TAILS = (
    "t₃ has no fourth moment, so a few hundred replications tend to understate the RMSE of least "
    "squares. Its variance is 3, so the true RMSE is √3 times the one under normal errors."
)


def run(study: Study) -> None:
    reps = study.replications(PUBLISHED_REPS, 40)
    designs, estimators = pq.simulate.koenker_designs(), pq.simulate.koenker_estimators()
    simulation = study.simulate("tables", designs, estimators, reps)
    cells = _cells(simulation)
    bias, rmse = (_side_by_side(cells, statistic) for statistic in ("bias", "rmse"))
    note = f"n = 50, T = 5. Ours: {reps:,} replications. Published: {PUBLISHED_REPS}."
    study.save_table("tables", cells)
    for name, frame in {"bias": bias, "rmse": rmse}.items():
        study.save_table(name, frame, pq.Table.from_frame(frame, notes=[note]))
    figures.shrinkage(study)
    sweep = figures.lambda_and_periods(study, min(reps, MOST_FIGURE_REPS))
    study.save_report(
        "Koenker's Monte Carlo tables",
        [
            f"Koenker (2004), section 4, in the author's version of May 2004. {note} "
            f"{failure_note(simulation)}",
            "Every estimator is scored on the median's slope. LS is pooled least squares, PLS is "
            "random-effects GLS, LSFE is within, and QR is the pooled median. PQR and QRFE fit the "
            "quartiles with weights 1:2:1, with `L1(0.5)` (the paper's λ = 1) and with no penalty. "
            "The paper does not say how the location-scale model's x is built: ours is iid χ²₃.",
            "## RMSE",
            *_verdict(cells),
            rmse,
            "## Bias",
            bias,
            "## Shrinkage",
            "The 50 effects of one χ²₃ sample of the location model, as λ grows.",
            "![The effects against λ](shrinkage.png)",
            "## Bias and RMSE against λ and T",
            f"PQR on the Gaussian location model, over {sweep.reps.max()} replications, of which "
            f"{sweep.failures.sum()} fits failed. The λ with the least RMSE in each design:",
            sweep.loc[
                sweep.groupby(["rho", "T"]).rmse.idxmin(), ["rho", "T", "lam", "bias", "rmse"]
            ]
            .astype({"rho": str, "lam": str})
            .set_axis(["ρ", "T", "λ", "Bias", "RMSE"], axis=1),
            "![Bias and RMSE against λ and T](lambda_and_T.png)",
        ],
    )


def _cells(simulation: pq.simulate.Simulation) -> pd.DataFrame:
    """One row for each design and estimator. One that always failed has no quantile, and stays."""
    summary = simulation.summary()
    summary = summary[summary["quantile"].fillna(0.5) == 0.5]
    summary[["model", "errors"]] = summary.design.str.split(", ", expand=True)
    keys = ["model", "errors", "estimator"]
    cells = summary[[*keys, "bias", "bias_se", "rmse", "rmse_se", "reps", "failures"]]
    cells = cells.merge(published(__file__), on=keys)
    return cells.assign(rmse_ratio=cells.rmse / cells.published_rmse)


def _side_by_side(cells: pd.DataFrame, statistic: str) -> pd.DataFrame:
    sources = {"ours": statistic, "published": f"published_{statistic}"}
    rows = [
        [f"{model}, {errors}", source, *design[column].round(4) + 0.0]
        for (model, errors), design in cells.groupby(["model", "errors"], sort=False)
        for source, column in sources.items()
    ]
    return pd.DataFrame(rows, columns=["Design", "Source", *cells.estimator.unique()])


def _verdict(cells: pd.DataFrame) -> list[str | pd.DataFrame]:
    gap = cells.rmse_ratio - 1
    far, worst = cells[~(gap.abs() <= TOLERANCE)], cells.iloc[gap.abs().argmax()]
    text = (
        f"{len(cells) - len(far)} of {len(cells)} RMSEs are within {TOLERANCE:.0%} of the "
        f"published ones. The median gap is {gap.abs().median():.1%}, and the largest is "
        f"{worst.rmse_ratio - 1:+.1%} ({worst.estimator}; {worst.model}, {worst.errors})."
    )
    if far.empty:
        return [text]
    # The paper gives no standard errors, so ours are rescaled to its number of replications.
    noise = far.rmse_se * (1 + far.reps / PUBLISHED_REPS) ** 0.5
    shown = far[["model", "errors", "estimator", "rmse", "published_rmse"]]
    shown = shown.assign(z=((far.rmse - far.published_rmse) / noise).map("{:+.1f}".format))
    text += (
        " Both sides are Monte Carlo estimates. For the cells outside, z is the gap in standard "
        "errors of the difference."
    )
    if ((far.errors == "t3") & far.estimator.str.contains("LS")).any():
        text += f" {HEAVY_TAILS}"
    headings = ["Model", "Errors", "Estimator", "Ours", "Published", "z"]
    return [text, shown.set_axis(headings, axis=1)]
