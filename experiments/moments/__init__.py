"""Quantiles via moments: the paper's Monte Carlo, and the short-panel estimators side by side."""

from collections.abc import Callable
from functools import partial
from typing import Any

import pandas as pd

import pqr_cvx as pq
from pqr_cvx.experiments import figures
from pqr_cvx.experiments.moments.designs import DynamicDesign, MomentsDesign
from pqr_cvx.experiments.study import Study, failure_note, published

QUANTILE, QUARTILE_TAUS, PERIODS = 0.25, [0.25, 0.5, 0.75], (5, 10, 20)
DIFFERENCES = {"level only": 0.0, "level and spread": 1.0}  # κ
JACKKNIFED = ", jackknifed"

Fit = Callable[[pd.DataFrame], pq.Result]
Blocks = list[str | pd.DataFrame]


def _fit(model: Any, formula: str, data: pd.DataFrame, **options: Any) -> pq.Result:
    return model(formula, data, "id", "t", **options).fit()


def _penalized(data: pd.DataFrame) -> pq.Result:
    return pq.PanelQR("y ~ x", data, "id", "t", quantiles=QUARTILE_TAUS).fit(pq.L1(0.5))


def _jackknifed(fit: Fit, data: pd.DataFrame) -> pq.Result:
    return fit(data).jackknife()


def _with_jackknife(fits: dict[str, Fit]) -> dict[str, Fit]:
    both: dict[str, Fit] = {}
    for name, fit in fits.items():
        both |= {name: fit, name + JACKKNIFED: partial(_jackknifed, fit)}
    return both


MOMENTS: dict[str, Fit] = {"Moments": partial(_fit, pq.LocationScale, "y ~ x", quantiles=QUANTILE)}
SHARED = partial(_fit, pq.PanelQR, "y ~ x", quantiles=QUARTILE_TAUS)
RIVALS: dict[str, Fit] = {
    "Shared effects": SHARED,
    "Shared, with means": partial(SHARED, correlated=True),
    "Effects by quantile": partial(_fit, pq.PanelQR, "y ~ x", quantiles=QUANTILE),
    "Canay": partial(_fit, pq.Canay, "y ~ x", quantiles=QUANTILE),
}


def _scores(
    study: Study, name: str, designs: dict[tuple[str, int], Any], fits: dict[str, Fit], reps: int
) -> tuple[pd.DataFrame, str]:
    """Bias, SD and RMSE at the lowest quantile, by case, T and estimator, with a note."""
    named = {f"{case}, T={T}": design for (case, T), design in designs.items()}
    simulation = study.simulate(name, named, fits, reps)
    summary = simulation.summary()
    summary = summary[summary["quantile"] == summary["quantile"].min()]
    keys = pd.DataFrame(list(designs), columns=["case", "T"]).assign(design=list(named))
    columns = ["case", "T", "estimator", "bias", "bias_se", "sd", "rmse", "rmse_se", "reps"]
    table = keys.merge(summary)[columns]
    note = f"{reps:,} replications. No bias has a standard error over {table.bias_se.max():.3f}."
    return table, f"{note} {failure_note(simulation)}"


def _side_by_side(table: pd.DataFrame) -> pd.DataFrame:
    """Bias (RMSE), as estimators by T."""
    cells = table.assign(cell=[f"{row.bias:.3f} ({row.rmse:.3f})" for row in table.itertuples()])
    wide = cells.pivot(index="estimator", columns="T", values="cell").loc[table.estimator.unique()]
    return wide.add_prefix("T = ").rename_axis(index="Estimator", columns=None).reset_index()


def _paper(study: Study) -> Blocks:
    theirs = published(__file__).rename(columns={"errors": "case"})
    designs = {
        (errors, T): MomentsDesign(500, T, errors)
        for errors, T in zip(theirs.case, theirs["T"], strict=True)
    }
    reps = study.replications(1000, 20)
    table, note = _scores(study, "paper", designs, _with_jackknife(MOMENTS), reps)
    table = table.merge(theirs)
    headings = {"case": "U", "T": "T", "estimator": "Estimator", "bias": "Bias"}
    headings |= {"published_bias": "Published bias", "sd": "SD"}
    headings |= {"published_sd": "Published SD"}
    shown = table[list(headings)].rename(columns=headings).round(3)
    study.save_table("paper", table, pq.Table.from_frame(shown, 3, notes=[note]))
    about = f"y = a + x + (1 + x) U, with n = 500 and τ = {QUANTILE}."
    return ["## Machado and Santos Silva's Monte Carlo", f"{about} {note}", shown]


def _comparison(study: Study) -> Blocks:
    designs = {
        (case, T): MomentsDesign(200, T, kappa=kappa)
        for case, kappa in DIFFERENCES.items()
        for T in PERIODS
    }
    fits = _with_jackknife(RIVALS | MOMENTS) | {"Koenker's L1(0.5)": _penalized}
    table, note = _scores(study, "comparison", designs, fits, study.replications(200, 3))
    cases = {case: _side_by_side(table[table.case == case]) for case in DIFFERENCES}
    shown = pd.concat(cases, names=["Individuals differ in"]).reset_index(level=0)
    study.save_table("comparison", table, pq.Table.from_frame(shown, notes=[note]))
    _draw(study, table)
    about = (
        f"Bias (RMSE) of the slope at τ = {QUANTILE} in y = a + x + (1 + x + κa) U, with normal U "
        "and n = 200. κ is 0 where individuals differ in level only, and otherwise 1."
    )
    return ["## Which estimator?", f"{about} {note}", shown]


def _draw(study: Study, table: pd.DataFrame) -> None:
    figure, axes = figures.canvas(2, 2, size=(8, 6), sharex=True, sharey=True)
    names = [name for name in table.estimator.unique() if not name.endswith(JACKKNIFED)]
    for row, case in zip(axes, DIFFERENCES, strict=True):
        for ax, suffix in zip(row, ("", JACKKNIFED), strict=True):
            for k, name in enumerate(names):
                line = table[(table.case == case) & (table.estimator == name + suffix)]
                ax.plot(line["T"], line.bias, label=name, **figures.line(k, marked=True))
            ax.axhline(0, color="0.5", linewidth=0.8)
            ax.set(title=case.capitalize() + suffix, xticks=PERIODS)
        row[0].set_ylabel(f"Bias at τ = {QUANTILE}")
    figure.supxlabel("Periods, T")
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    study.save_figure("bias", figure, table)


def _dynamic(study: Study) -> Blocks:
    def instrumented(by: str) -> Fit:
        return partial(_fit, pq.InstrumentalQR, f"y ~ x + [lag(y) ~ {by}]", weights="used")

    free: Fit = partial(_fit, pq.PanelQR, "y ~ lag(y) + x", weights="used")
    moments: Fit = partial(_fit, pq.LocationScale, "y ~ lag(y) + x", weights="used")
    fits = _with_jackknife({"Fixed effects": free, "Moments": moments})
    fits |= {f"Instrument {by}": instrumented(by) for by in ("lag(x)", "lag(y, 2)")}
    designs = {("dynamic", T): DynamicDesign(200, T) for T in PERIODS}
    table, note = _scores(study, "dynamic", designs, fits, study.replications(200, 3))
    shown = _side_by_side(table)
    study.save_table("dynamic", table, pq.Table.from_frame(shown, notes=[note]))
    about = "Bias (RMSE) of the 0.5 in y = α + 0.5 lag(y) + x + u, at the median, with n = 200."
    return ["## A lagged outcome", f"{about} {note}", shown]


def run(study: Study) -> None:
    blocks = [*_paper(study), *_comparison(study), *_dynamic(study)]
    study.save_report("Quantiles via moments", blocks, digits=3)
