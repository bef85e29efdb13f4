"""What an estimator returns beside its blocks, and blocks read as matrices or by several names."""

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest

import pqr_cvx as pq


class OwnFit(pq.Estimator):
    """Fixed effects, which it reports only through its fitted values."""

    def estimate(self, panel):
        fit = self.solve(panel)
        extras = {"spread": 1.5, "sizes": pd.Series(panel.sizes, panel.entities)}
        return pq.Estimate(fit.params, fitted=fit.fitted(panel), extras=extras)


class WithBlocks(pq.Estimator):
    def estimate(self, panel):
        return self.solve(panel)


def test_own_fitted_values_serve_everything_but_prediction(panel):
    arguments = {"formula": "y ~ x", "data": panel, "entity": "id", "quantiles": [0.3, 0.7]}
    fit, plain = OwnFit(**arguments).fit(), pq.PanelQR(**arguments).fit()
    pd.testing.assert_frame_equal(fit.resids, plain.resids)
    pd.testing.assert_series_equal(fit.pseudo_r2, plain.pseudo_r2)
    assert fit.crossing_share == plain.crossing_share
    with pytest.raises(pq.DataError, match="has fitted_values, but cannot predict"):
        fit.predict(panel)


def test_extras_are_a_copy_and_numbers_are_in_the_summary(panel):
    fit = OwnFit("y ~ x", panel, "id").fit()
    sizes = fit.extras["sizes"]
    sizes.iloc[:] = 0
    assert fit.extras["sizes"].sum() == len(panel)
    facts = dict(fit.summary().facts)
    assert facts["spread"] == "1.5" and "sizes" not in facts


def test_a_block_as_a_matrix_has_its_levels_and_its_missing_cells(panel):
    model = pq.QuantReg("y ~ x | id:t", panel, "id", "t", quantiles=[0.3, 0.7])
    fit = model.fit(pq.Nuclear(0.5, on="id:t"))
    matrix = fit.matrix("id:t", 0.7)
    assert matrix.shape == (24, 7) and matrix.notna().all(axis=None)
    levels = fit.blocks["id:t"][0.7]
    np.testing.assert_array_equal(matrix.stack()[levels.index], levels)
    assert not any("missing" in name for name in fit.blocks)
    with pytest.raises(pq.DataError, match="quantile"):
        fit.matrix("id:t")


@pytest.mark.parametrize(("on", "lines"), [(["t[x]", "t[v]"], 14), (["t[x]", "z"], 8)])
def test_a_path_draws_all_that_its_penalty_is_on(panel, on, lines):
    penalty = pq.Custom(lambda a, b: cp.sum_squares(a) + cp.sum_squares(b), on=on)
    path = pq.QuantReg("y ~ x + v + z | t[x] + t[v]", panel, "id", "t").path(penalty, lams=[1, 2])
    assert len(path.plot_effects().collections[0].get_segments()) == lines
    assert [line.get_label() for line in path.plot_effects(on="z").lines] == ["z"]


@pytest.mark.parametrize(
    "step", [lambda fit: fit.jackknife(), lambda fit: fit.bootstrap(2).reference]
)
def test_own_fitted_values_follow_the_jackknife_and_the_reference(panel, step):
    own, plain = (step(kind("y ~ x", panel, "id", "t").fit()) for kind in (OwnFit, WithBlocks))
    pd.testing.assert_frame_equal(own.fitted_values, plain.fitted_values)
    assert len(own.extras["sizes"]) == 24
