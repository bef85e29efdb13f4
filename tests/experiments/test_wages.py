"""The wage study against L'Hour, Paul-Delvaux and Saleille (2015)."""

import numpy as np
import pandas as pd
import pytest

from pqr_cvx.experiments.study import Study, published
from pqr_cvx.experiments.wages import figures as wage_figures
from pqr_cvx.experiments.wages import model as wage_model

COLUMNS = ["q25", "q50", "q75"]
ROUNDING = 5e-5


@pytest.fixture
def folder(reproduce):
    return reproduce("wages")


def gaps(figure):
    return np.abs(figure[COLUMNS].to_numpy() - figure.filter(like="reference").to_numpy())


def assert_is_table1(table):
    assert len(table) == 33
    table = table.set_index(["term", "quantile"]).sort_index()
    assert table.estimate["union"].round(4).tolist() == [0.0650, 0.0627, 0.0589]
    assert -0.1265 < table.estimate["black", 0.25] < -0.1195  # not unique
    # Printed as 0.5746, though every solver puts it 7e-7 short of rounding up to that.
    assert table.estimate["Intercept", 0.75] == pytest.approx(0.5745493, abs=2e-7)
    gap = (table.estimate - table.published).abs().drop("black").drop(("Intercept", 0.75))
    assert gap.max() < ROUNDING


def test_table1_is_the_published_one(folder):
    assert_is_table1(pd.read_csv(folder / "table1.csv"))
    assert "The objective is 449.27596." in (folder / "report.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("solver", ["structured", "clarabel", "highs"])
def test_every_solver_gives_table1(wages, solver):
    fit = wage_model.quartile_model(wages).fit(wage_model.PENALTY, solver=solver)
    assert fit.solver.lower() == solver
    assert round(fit.objective, 5) == 449.27596
    assert_is_table1(fit.tidy().merge(published(wage_model.__file__, "table1")))


def test_published_standard_errors_are_those_of_the_loss_only_bootstrap(folder):
    table = pd.read_csv(folder / "table1.csv")
    assert (table.rqpd_std_error / table.published_std_error).median() == pytest.approx(1, abs=0.1)
    invariant = table[table.term.isin(["black", "hisp", "educ"])]
    assert (invariant.std_error / invariant.published_std_error).min() > 1.5


def test_table2_is_the_published_one(folder):
    table = pd.read_csv(folder / "table2.csv").set_index(["estimator", "term"])
    assert len(table) == 18
    assert table.estimate.xs("union", level="term").round(4).tolist() == [0.0759, 0.1422]
    assert (table.std_error - table.published_std_error).abs().max() < ROUNDING
    unique = table.drop(("median", "poorhlth"))
    assert (unique.estimate - unique.published).abs().max() < ROUNDING


@pytest.mark.parametrize(("name", "points"), [("figure1", 8), ("figure3", 11)])
def test_every_quick_point_is_a_published_point(folder, name, points):
    figure = pd.read_csv(folder / f"{name}.csv")
    assert len(figure) == points
    assert (gaps(figure) < 2e-4).all()


def test_figure1_matches_at_all_fifty_points(wages, tmp_path):
    model = wage_model.quartile_model(wages)
    figure = wage_figures.premium_by_lambda(Study(tmp_path, n_jobs=1), model)
    assert len(figure) == 50
    assert (gaps(figure) < 2e-4).all()
    assert figure[COLUMNS].iloc[-1].round(4).tolist() == [0.1481, 0.1422, 0.1631]


def test_figure2_puts_each_quartile_against_its_own_weight(folder):
    own = pd.read_csv(folder / "figure2.csv").round({"weight": 6}).set_index(["quantile", "weight"])
    assert own.union[0.25, 0.45] == pytest.approx(0.069395, abs=2e-4)
    assert own.union[0.5, 0.9] == pytest.approx(0.050588, abs=2e-4)


def test_histograms_hold_every_man(folder):
    wages, effects = (pd.read_csv(folder / f"figure{k}.csv") for k in (4, 5))
    assert wages["count"].sum() == effects["count"].sum() == 545
    assert wages.density.sum() * 0.1 == pytest.approx(1)
    tallest = effects.loc[effects["count"].idxmax()]
    assert (tallest.lower, tallest.upper) == (-0.05, 0)
    assert tallest["count"] == pytest.approx(84, abs=5)


def test_figures_and_report_are_written(folder):
    for k in range(1, 6):
        assert (folder / f"figure{k}.png").read_bytes().startswith(b"\x89PNG")
        assert (folder / f"figure{k}.pdf").read_bytes().startswith(b"%PDF")
    for k in (1, 2):
        assert r"\begin{tabular}" in (folder / f"table{k}.tex").read_text(encoding="utf-8")
    report = (folder / "report.md").read_text(encoding="utf-8")
    assert "Figure 4 is 1.6629" in report
    assert report.count('The null "No shrinkage bias" is') == 2
    assert all(f"| {rule} |" in report for rule in ("lamarche", "cv", "bic"))
