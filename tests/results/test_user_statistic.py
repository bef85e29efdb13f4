"""``bootstrap(statistic=...)``: what a draw's fit holds, and the frames, tables and plots."""

import pickle
from dataclasses import replace

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest

import pqr_cvx as pq

TAUS = [0.3, 0.7]
GRID = pd.DataFrame({"x": [-1, 0.1 + 0.2, 2], "id": -1}).set_index("x", drop=False)


@pytest.fixture
def fit(panel):
    return pq.PanelQR("y ~ x", panel, "id", "t", quantiles=TAUS).fit(pq.L2(0.5))


def curve(fit):
    return fit.predict(GRID, unseen="zero")


def last_draw(fit, **options):
    """The result that a statistic receives for the last of two draws."""
    seen = []
    fit.bootstrap(2, conventional=True, statistic=lambda f: seen.append(f) or 0.0, **options)
    return seen[2]  # after the sample and the first draw


@pytest.mark.parametrize("conventional", [False, True])
@pytest.mark.parametrize("options", [{}, {"scheme": "weights"}, {"cluster": ("id", "t")}])
def test_the_coefficients_as_a_statistic_are_tidy(fit, conventional, options):
    options = options | {"conventional": conventional}
    drawn, plain = (
        fit.bootstrap(20, statistic=lambda f: f.params, **options),
        fit.bootstrap(20, **options),
    )
    pd.testing.assert_frame_equal(drawn.statistics, drawn.tidy())
    pd.testing.assert_frame_equal(drawn.tidy_statistics(0.8), drawn.tidy(0.8))
    np.testing.assert_allclose(drawn.std_errors, plain.std_errors, rtol=1e-3)


def test_a_draw_is_the_fit_of_the_resampled_frame(panel, draw):
    def fitted(data):
        return pq.PanelQR("y ~ x | t", data, "id", "t").fit(pq.L2(0.5) + pq.L2(1, on="t"))

    copies = draw(panel)
    drawn, expected = last_draw(fitted(panel)), fitted(copies)
    for read in (
        lambda f: f.params,
        lambda f: f.effects,
        lambda f: f.blocks["t"],
        lambda f: f.resids,
    ):
        np.testing.assert_allclose(read(drawn), read(expected), atol=1e-5)
    np.testing.assert_array_equal(panel.y[drawn.resids.index], copies.y)

    predicted = drawn.predict(panel)[0.5]
    assert (predicted.notna() == panel.id.isin(drawn.effects.index)).all()
    np.testing.assert_allclose(
        predicted[drawn.resids.index], expected.fitted_values[0.5], atol=1e-5
    )


def test_a_free_level_that_a_draw_lacks_has_no_value(panel):
    model = pq.QuantReg("y ~ x | g", panel.assign(g=np.where(panel.t, 0, panel.id)), "id")
    drawn = last_draw(model.fit())
    levels = drawn.blocks["g"][0.5]
    assert set(levels.dropna().index) == {0, *drawn.panel.entities}


def test_values_are_matched_by_label_for_any_number_of_workers(fit):
    drawn = fit.bootstrap(20, n_jobs=2, statistic=lambda f: f.params[0.3].sample(frac=1))
    serial = fit.bootstrap(20, n_jobs=1, statistic=lambda f: f.params[0.3])
    shuffled = drawn.statistics.sort_values("term", ignore_index=True)
    pd.testing.assert_frame_equal(shuffled, serial.statistics)


@pytest.mark.parametrize(
    ("function", "terms", "quantiles"),
    [
        (lambda f: f.objective, ["statistic"], [np.nan]),
        (lambda f: f.params.loc["x"], ["x", "x"], TAUS),
        (lambda f: f.effects.quantile(TAUS), ["0.3", "0.7"], [np.nan] * 2),
        (
            lambda f: {"b": f.params.loc["x"], "sd": f.effects.std()},
            ["b", "b", "sd"],
            [*TAUS, np.nan],
        ),
        (lambda f: f.params.to_numpy()[1:], ["0, 0", "0, 1"], [np.nan] * 2),
        (lambda f: curve(f)[[0.7]], ["-1.0", "0.3", "2.0"], [0.7] * 3),
    ],
)
def test_labels(fit, function, terms, quantiles):
    frame = fit.bootstrap(9, conventional=True, statistic=function).statistics
    assert frame.term.tolist() == terms and frame.std_error.gt(0).all()
    np.testing.assert_array_equal(frame["quantile"], quantiles)


@pytest.mark.parametrize(
    ("function", "scheme"),
    [
        (lambda f: f.effects, "pairs"),
        (lambda f: f.effects[107], "pairs"),
        (lambda f: f.resids.loc[[3]].mean(), "pairs"),
        (lambda f: f.effects, "weights"),
        (lambda f: f.effects.var(), "weights"),
        (lambda f: f.resids.std(), "weights"),
    ],
)
def test_what_the_draws_cannot_support_is_withheld(fit, function, scheme):
    drawn = fit.bootstrap(40, scheme=scheme, conventional=True, statistic=function)
    with pytest.warns(pq.PqrWarning, match="an individual's own effect"):
        frame = drawn.statistics
    assert frame.estimate.notna().all() and frame.conf_low.isna().all()


def test_a_break_that_the_penalty_holds_at_zero_has_no_error(panel):
    penalty = pq.Custom(lambda a: 1e3 * cp.sum(cp.abs(cp.diff(a))), on="t[x]")
    fit = pq.PanelQR("y ~ x | t[x]", panel, "id", "t").fit(penalty, solver="clarabel")
    drawn = fit.bootstrap(9, conventional=True, statistic=lambda f: f.blocks["t[x]"].diff()[1:4])
    with pytest.warns(pq.PqrWarning, match="stays at one value"):
        assert drawn.statistics.std_error.isna().all()


def test_a_statistic_says_when_it_has_no_reference(fit):
    drawn = fit.bootstrap(20, statistic=lambda f: {"sd": f.effects.std(), "b": f.params.iloc[1, 0]})
    with pytest.warns(pq.PqrWarning, match="reference fit gives no error for sd,"):
        assert drawn.statistics.reference.isna().tolist() == [True, False]
    kept = pickle.loads(pickle.dumps(drawn.uncertainty.conventional))
    assert "reference" not in replace(drawn, uncertainty=kept).statistics


def test_a_choice_is_repeated_for_a_statistic(panel):
    choice = pq.PanelQR("y ~ x", panel, "id").select([pq.L2(0.01), pq.L2(0.3), pq.L2(99)], by="bic")
    drawn = choice.bootstrap(9, statistic=lambda f: f.params)
    pd.testing.assert_frame_equal(drawn.statistics, drawn.tidy())


@pytest.mark.parametrize(
    ("statistic", "message"),
    [
        ("var", "is a function"),
        (lambda f: None, "returns a number"),
        (lambda f: {}, "no values"),
        (lambda f: f.effects.to_numpy(), "matched by label"),
    ],
)
def test_refusals(fit, statistic, message):
    with pytest.raises(pq.DataError, match=message):
        fit.bootstrap(9, statistic=statistic)
    with pytest.raises(pq.InferenceError, match="statistic=function"):
        fit.bootstrap(2).tidy_statistics()


def test_a_table_of_frames_has_the_cells_of_the_fit(fit):
    drawn = fit.bootstrap(20, statistic=lambda f: f.params)
    terms = {"x": "Slope"}
    frames, fits = (
        pq.table([drawn.statistics, fit.lincom("x")], terms),
        pq.table([drawn, fit], terms),
    )
    assert (frames.header, frames.body) == (fits.header, fits.body)
    with pytest.raises(pq.DataError, match="not both"):
        pq.table([drawn, drawn.statistics])


def test_a_curve_is_a_line_with_its_band(fit):
    frame = fit.bootstrap(20, statistic=curve).statistics
    ax, upper = pq.plot(frame), frame[frame["quantile"] == 0.7]
    assert ax.get_xlabel() == "x" and len(ax.lines) == len(ax.collections) == 2
    np.testing.assert_allclose(ax.lines[1].get_xydata(), np.c_[GRID.x, upper.estimate])
    assert ax.collections[1].get_paths()[0].vertices[:, 1].max() == upper.conf_high.max()
    assert pq.plot(frame, "2.0").lines[0].get_xdata().tolist() == TAUS
    points = pq.plot_coefficients(frame, quantiles=0.7).lines[1]
    np.testing.assert_allclose(points.get_ydata(), upper.estimate)
    with pytest.raises(pq.DataError, match="its own intervals"):
        pq.plot(frame, level=0.9)


def test_the_error_of_the_effects_variance_is_that_of_a_sample_variance():
    data = pq.simulate.Design(n=200, T=4).draw(seed=0)
    fit = pq.PanelQR("y ~ x", data, "id", loss=pq.Expectile()).fit()
    squares = (fit.effects - fit.effects.mean()) ** 2
    drawn = fit.bootstrap(150, conventional=True, statistic=lambda f: f.effects.var())
    assert drawn.statistics.std_error[0] == pytest.approx(squares.sem(), rel=0.15)
