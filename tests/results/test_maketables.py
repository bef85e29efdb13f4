"""maketables takes a result, and shows every one of its quantiles."""

import maketables
import pytest

import pqr_cvx as pq

SLOPES = ["0.474", "0.56", "0.644"]  # R's, at the quartiles


@pytest.fixture
def fit(engel):
    return pq.QuantReg("foodexp ~ income", engel, quantiles=[0.25, 0.5, 0.75]).fit()


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: [f], lambda f: {"a": f}.values()])
def test_each_quantile_is_a_column(fit, wrap):
    table = maketables.ETable(wrap(fit.asymptotic()))
    cells = table.df.xs("income", level=-1).iloc[0].tolist()
    assert len(cells) == 3
    for cell, b, se in zip(cells, SLOPES, ["0.029", "0.028", "0.023"], strict=True):
        assert cell.startswith(b) and f"({se})" in cell
    assert "foodexp (τ = 0.75)" in str(table.df.columns.tolist())
    assert table.df.xs("Observations", level=-1).iloc[0].tolist() == ["235"] * 3


def test_fits_with_and_without_standard_errors_mix(fit, engel):
    mean = pq.PooledLS("foodexp ~ income", engel).fit().asymptotic()
    latex = maketables.ETable([fit, mean]).make("tex")
    assert all(b in latex for b in [*SLOPES, "0.485"])
    assert "nan" not in latex.lower()


def test_the_protocol_on_a_whole_result_keeps_every_quantile(fit):
    b = fit.__maketables_coef_table__["b"]
    assert len(b) == 6
    assert b["income (τ = 0.75)"] == pytest.approx(0.64401414)


def test_confidence_limits_are_the_fits_own(fit):
    fit = fit.asymptotic()
    table = maketables.ETable(fit, coef_fmt="ci95l:.4f ci90u:.4f")
    low, high = fit.conf_int().lower["income"], fit.conf_int(0.9).upper["income"]
    expected = [f"{a:.4f} {b:.4f}" for a, b in zip(low, high, strict=True)]
    assert table.df.xs("income", level=-1).iloc[0].tolist() == expected
