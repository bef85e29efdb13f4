"""An event study is drawn along its periods, and measured from its base."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import pqr_cvx as pq

TERM = "C(year, Treatment(1983)):treated"


@pytest.fixture
def events():
    data = pq.simulate.Design(n=30, T=5).draw()
    data = data.assign(year=data.t + 1981, treated=data.id % 2)
    return data.assign(rel=np.where(data.treated, (data.t - 2 - data.id % 4 // 2).clip(-2), -1))


def ticks(ax):
    return [label.get_text() for label in ax.get_xticklabels()]


def marks(ax, hollow=False):
    lines = [line for line in ax.lines if line.get_linestyle() == "None"]
    return [line for line in lines if (line.get_markerfacecolor() == "white") == hollow]


@pytest.mark.parametrize("term", ["rel", "C(rel, Treatment(-1))"])
def test_relative_time_has_its_base_at_zero(events, term):
    fit = pq.PanelLS("y ~ x + C(rel, Treatment(-1)) | year", events, "id").fit().asymptotic()
    ax, tidy = fit.plot_coefficients(term, level=0.9), fit.tidy(0.9)[2:]
    assert ticks(ax) == ["−2", "−1", "0", "1", "2"]
    assert_allclose(marks(ax)[0].get_xydata().T, [[-2, 0, 1, 2], tidy.estimate])
    assert_allclose(marks(ax, hollow=True)[0].get_xydata(), [[-1, 0]])
    limits = np.array(ax.collections[0].get_segments())[:, :, 1]
    assert_allclose(limits, tidy[["conf_low", "conf_high"]])


@pytest.mark.parametrize("effects", ["shared", "by_quantile"])
def test_an_interaction_is_measured_from_its_base_at_each_quantile(events, effects):
    options = {"quantiles": [0.3, 0.7], "effects": effects, "drop_absorbed": True}
    fit = pq.PanelQR(f"y ~ x + {TERM} | year", events, "id", **options).fit().bootstrap(9)
    base = "C(year, Treatment(1983))[1983]:treated"
    gaps = fit.lincom(TERM)
    gaps = gaps[~gaps.term.str.startswith(base) & (gaps["quantile"] == 0.7)]
    ax = fit.plot_coefficients("treated:year", quantiles=0.7)
    assert ticks(ax) == ["1981", "1982", "1983", "1984", "1985"]
    assert_allclose(marks(ax)[0].get_ydata(), gaps.estimate)
    assert_allclose(np.array(ax.collections[0].get_segments())[:, 1, 1], gaps.conf_high)
    assert ax.get_ylabel().endswith("relative to 1983")


def test_slopes_by_group_have_no_base(events):
    fit = pq.PooledLS("y ~ C(year):x", events).fit()
    ax = fit.plot_coefficients()
    assert_allclose(marks(ax)[0].get_ydata(), fit.params["mean"][1:])
    assert ax.get_ylabel() == "Coefficient on x"


def test_other_terms_get_a_row_each_and_no_mark_hides_another(panel):
    fits = {
        "_Q": pq.QuantReg("y ~ x + kind", panel, quantiles=[0.3, 0.7]).fit().asymptotic(),
        "LS": pq.PooledLS("y ~ x", panel).fit(),
    }
    ax = pq.plot_coefficients(fits)
    assert [label.get_text() for label in ax.get_yticklabels()] == ["x", "kind = b", "kind = c"]
    assert_allclose(marks(ax)[1].get_xdata(), fits["_Q"].params[0.7][1:])
    assert len({line.get_ydata()[0] for line in marks(ax)}) == 3
    assert len(ax.get_legend().get_texts()) == 3
    with pytest.raises(pq.DataError, match="LS has none of these"):
        pq.plot_coefficients(fits, "kind")


def test_many_periods_get_few_labels_and_the_base_is_one():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"year": np.arange(1950, 2020).repeat(2), "y": rng.normal(size=140)})
    labels = ticks(pq.PooledLS("y ~ C(year, Treatment(1983))", data).fit().plot_coefficients())
    assert "1983" in labels
    assert len(labels) <= 12


def test_fits_named_by_horizon_are_drawn_along_it(events):
    fits = {h: pq.PanelQR(f"lead(y, {h}) ~ x", events, "id", "t").fit() for h in (2, 1)}
    ax = pq.plot_coefficients(fits, "x")
    drawn = next(line for line in ax.lines if line.get_linestyle() == "None").get_xydata()
    assert_allclose(drawn, [[h, fit.params.loc["x", 0.5]] for h, fit in fits.items()])
