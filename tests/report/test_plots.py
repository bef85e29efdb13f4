"""Plots draw the results' numbers on the axes given, and change nothing else."""

import cvxpy as cp
import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose

import pqr_cvx as pq


def model(data):
    return pq.PanelQR("y ~ x", data, "id", quantiles=[0.6, 0.3])


PLOTS = {
    "process": lambda d, ax: model(d).fit().bootstrap(3).plot("x", ax=ax),
    "effects": lambda d, ax: model(d).fit().plot_effects(ax=ax),
    "effects by quantile": lambda d, ax: (
        pq.PanelQR("y ~ x", d, "id", quantiles=[0.3, 0.6], effects="by_quantile")
        .fit()
        .plot_effects(ax=ax)
    ),
    "path": lambda d, ax: model(d).path(pq.L1()).plot("x", ax=ax),
    "path of effects": lambda d, ax: model(d).path(pq.L1()).plot_effects(ax=ax),
    "sweep": lambda d, ax: model(d).sweep_weights().plot("x", against=0.3, ax=ax),
    "choice": lambda d, ax: model(d).select(pq.L1()).plot(ax=ax),
    "criterion": lambda d, ax: pq.GroupedQR("y ~ x", d, "id").fit().plot_criterion(ax=ax),
    "merging": lambda d, ax: pq.GroupedQR("y ~ x", d, "id").fit().plot_path(ax=ax),
}


@pytest.mark.parametrize("plot", PLOTS.values(), ids=PLOTS)
def test_a_plot_uses_the_axes_given_and_leaves_the_style_alone(panel, plot):
    figure, ax = plt.subplots()
    style = mpl.rcParams.copy()
    assert plot(panel, ax) is ax
    assert ax.has_data() and ax.get_xlabel() and ax.get_ylabel()
    assert plt.get_fignums() == [figure.number]
    assert plot(panel, None).figure is not figure
    assert mpl.rcParams == style


def test_an_overlay_draws_estimates_in_order_of_tau_with_their_band(panel):
    fit, mean = model(panel).fit().bootstrap(5), pq.PanelLS("y ~ x", panel, "id").fit()
    ax = pq.plot({"Quantiles": fit, "Mean": mean}, "x", level=0.8)
    assert_allclose(ax.lines[0].get_xydata(), fit.params.loc["x"].sort_index().reset_index())
    assert_allclose(ax.lines[1].get_ydata(), mean.params.loc["x", "mean"])
    band = np.unique(ax.collections[0].get_paths()[0].vertices[:, 1])
    assert_allclose(band, np.sort(fit.conf_int(0.8).loc["x"], axis=None))


def test_a_grid_has_every_coefficient_and_one_legend(panel):
    wide = pq.QuantReg("y ~ v + x + kind", panel, quantiles=[0.6, 0.3]).fit().asymptotic()
    figure = pq.plot({"Narrow": model(panel).fit(), "Wide": wide})
    axes = {ax.get_title(): ax for ax in figure.axes}
    assert list(axes) == ["Intercept", "x", "v", "kind = b", "kind = c"]
    assert_allclose(axes["v"].lines[0].get_ydata(), wide.params.loc["v"].sort_index())
    band = np.unique(axes["v"].collections[0].get_paths()[0].vertices[:, 1])
    assert_allclose(band, np.sort(wide.conf_int().loc["v"], axis=None))

    (legend,) = figure.legends
    assert [text.get_text() for text in legend.get_texts()] == ["Narrow", "Wide"]
    assert not any(ax.get_legend() for ax in figure.axes)
    colours = {legend.get_lines()[1].get_color(), axes["x"].lines[1].get_color()}
    assert colours == {axes["v"].lines[0].get_color()}  # though Narrow is missing from v's panel


def test_a_grid_takes_labels_frames_and_the_users_axes(panel):
    fit = model(panel).fit()
    figure, axes = plt.subplots(1, 2)
    assert pq.plot(fit.tidy(), {"x": "Cost $^$", "Intercept": "Level"}, ax=axes) is figure
    assert [ax.get_title() for ax in axes] == [r"Cost \$^\$", "Level"]
    assert_allclose(axes[0].lines[0].get_ydata(), fit.params.loc["x"].sort_index())
    with pytest.raises(pq.DataError, match="needs 2 axes"):
        pq.plot(fit, ax=axes[0])


def test_a_grid_too_large_to_read_is_refused(wages):
    with pytest.raises(pq.DataError, match="up to 60 coefficients, and there are 70"):
        pq.plot(pq.PooledLS("lwage ~ C(nr)", wages[: 70 * 8]).fit())


def test_a_choice_among_models_without_penalties_speaks_of_none(panel):
    choice = pq.select({k: pq.QuantReg(f"y ~ {x}", panel) for k, x in enumerate("xv")})
    assert "None" not in repr(choice) and "penalty" not in choice.curve
    assert "λ" not in choice.plot().get_xlabel()


def test_a_level_with_no_band_to_draw_is_refused(panel):
    with pytest.raises(pq.InferenceError, match="no standard errors"):
        pq.plot([model(panel).fit()], "x", level=0.8)


def test_a_path_draws_each_quantile_under_its_own_label(panel):
    path = model(panel).path(pq.L1(), [1, 0, 0.5])
    lines = {line.get_label(): line.get_xydata() for line in path.plot("x").lines}
    for tau in (0.3, 0.6):
        assert_allclose(lines[f"τ = {tau}"], path.coef("x")[tau].sort_index().reset_index())


def test_names_are_neither_typeset_nor_hidden(panel):
    name = "_cost $^$ in %"  # as mathematics this would not even draw
    fit = pq.QuantReg(f"y ~ `{name}`", panel.rename(columns={"x": name})).fit()
    ax = pq.plot({name: fit, "other": fit}, name)
    ax.figure.canvas.draw()
    assert ax.get_ylabel().endswith(r"_cost \$^\$ in %")
    assert len(ax.get_legend().get_texts()) == 2


def test_intervals_at_one_quantile_do_not_hide_each_other(panel):
    fits = [
        estimator("y ~ x", panel, "id").fit().bootstrap(3) for estimator in (pq.PanelQR, pq.Canay)
    ]
    ax = pq.plot(fits, "x")
    left, right = (line.get_xdata()[0] for line in ax.lines)
    assert left < 0.5 < right
    assert ax.get_xticks().tolist() == [0.5]


def test_a_small_block_is_drawn_level_by_level():
    data = pq.simulate.Design(n=10, T=5).draw(0)
    fit = pq.PanelQR("y ~ x | id + t", data, quantiles=[0.25, 0.75]).fit()
    drawn = [line.get_ydata() for line in fit.plot_effects(on="t").lines]
    assert_allclose(np.transpose(drawn), fit.blocks["t"])
    assert fit.plot_effects(5, on="t").get_ylabel() == "Levels"
    with pytest.raises(pq.DataError, match="on='t'"):
        fit.plot_effects("t")


def test_a_path_of_few_slopes_names_them():
    data = pq.simulate.Design(n=10, invariant=True).draw(0)
    path = pq.QuantReg("y ~ x + z", data).path(pq.L1(on="slopes"), [0, 1, 9])
    ax = path.plot_effects()
    assert [label.get_text() for label in ax.get_legend().get_texts()] == ["x", "z"]
    assert_allclose(ax.lines[1].get_ydata(), path.coef("z")[0.5])


@pytest.mark.parametrize(
    ("loss", "word"),
    [
        (pq.Expectile(), "expectile"),
        (pq.CustomLoss(lambda r, tau: cp.huber(r, tau)), "M-quantile"),
    ],
)
def test_a_fit_is_named_after_what_its_loss_estimates(panel, loss, word):
    fit = pq.PanelQR("y ~ x", panel, "id", quantiles=[0.2, 0.8], loss=loss).fit().bootstrap(9)
    printed = f"{fit}{pq.table(fit)}{fit.test_equal_slopes()}".lower()
    assert printed.startswith(f"panel {word.lower()} regression")
    assert "quantile" not in printed.replace(word.lower(), "")
    assert fit.plot("x").get_xlabel().lower() == f"{word.lower()} τ"
    assert fit.tidy()["quantile"].tolist() == [0.2, 0.8] * 2


def test_the_legend_of_many_coefficients_hides_no_interval_and_no_title(panel):
    fit = pq.QuantReg("y ~ x + C(t)", panel, quantiles=[0.25, 0.5, 0.75]).fit().asymptotic("iid")
    for terms in ("C(t)", None):
        ax = pq.plot_coefficients({"One fit": fit, "Another": fit}, terms)
        ax.set_title("A title")
        ax.figure.draw_without_rendering()
        legend = ax.get_legend().get_window_extent()
        ends = np.concatenate([np.concatenate(c.get_segments()) for c in ax.collections])
        assert ax.transData.transform(ends)[:, 1].max() < legend.y0
        assert legend.y1 < ax.title.get_window_extent().y0
