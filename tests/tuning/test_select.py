"""The three rules for λ."""

import cvxpy as cp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from tqdm import tqdm

import pqr_cvx as pq

pytestmark = pytest.mark.filterwarnings("ignore:The choice is at the edge")
LAMS = [0.13, 0.6, 1.1, 9]


@pytest.mark.parametrize("penalty", [pq.L1(), pq.L2(), pq.Fused()], ids=repr)
@pytest.mark.parametrize("quantiles", [0.5, [0.25, 0.5, 0.75]], ids=str)
def test_degrees_of_freedom_do_not_depend_on_the_solver(wages, penalty, quantiles):
    # Dummies and an even T make the optimum a face, on which solvers pick different points.
    model = pq.PanelQR("lwage ~ union + married", wages.head(160), "nr", quantiles=quantiles)
    solvers = ["structured", "clarabel"] + ["highs"] * (not isinstance(penalty, pq.L2))
    first, *others = (
        model.select(penalty, "bic", lams=[0.25, 0.5, 1, 2], solver=s) for s in solvers
    )
    for other in others:
        assert_array_equal(other.curve.df, first.curve.df)
        assert other.lam == first.lam


@pytest.mark.parametrize("quantiles", [[0.5], [0.3, 0.6]], ids=str)
def test_bic_for_l1_counts_coefficients_and_nonzero_effects(panel, quantiles):
    panel = panel[panel.id > 100]  # with an even number of effects, their level is not unique
    model, N = pq.PanelQR("y ~ x + v", panel, "id", quantiles=quantiles, weights="w"), len(panel)
    choice, path = model.select(pq.L1(), "bic", lams=LAMS), model.path(pq.L1(), LAMS)
    df = np.array([fit.params.size + 23 - fit.zero_effects for fit in path])
    loss = np.array([fit.objective - fit.penalty.lam * fit.effects.abs().sum() for fit in path])
    assert_array_equal(choice.curve.df, df)
    assert_allclose(choice.curve.criterion, np.log(loss / N) + df * np.log(N) / (2 * N), atol=0.01)


def test_bic_finds_a_few_large_effects():
    data = pq.simulate.Design(n=40, T=25).draw(0)
    data["y"] += 6 * (data.id < 4) - data.effect
    effects = pq.PanelQR("y ~ x", data, "id").select(pq.L1(), "bic").fit.effects
    assert (effects[:4] > 3).all()
    assert (effects[4:].abs() > 1e-5).sum() <= 4


def test_leaving_out_one_row_at_a_time_is_the_closed_form(panel):
    data = panel[panel.t < 3].head(30)
    choice = pq.PanelLS("y ~ x", data, "id").select(pq.L2(), "cv", lams=[0.5, 4], folds=30)
    A = np.c_[np.ones(30), data.x, np.repeat(np.eye(10), 3, axis=0)]
    for lam, criterion in choice.curve.criterion.items():
        hat = A @ np.linalg.solve(A.T @ A + np.diag([0, 0] + [lam] * 10), A.T)
        assert criterion == pytest.approx(
            np.mean(((data.y - hat @ data.y) / (1 - hat.diagonal())) ** 2)
        )


def test_cross_validation_shrinks_more_when_effects_are_smaller():
    data = pq.simulate.Design(n=80).draw(0)
    large, none = (
        pq.PanelQR("y ~ x", data.assign(y=data.y + k * data.effect), "id").select(
            pq.L1(), "cv", lams=LAMS
        )
        for k in (4, -1)
    )
    assert large.lam <= 0.6 < none.lam


def test_cross_validation_keeps_individuals_seen_once_and_ignores_order_and_jobs(panel):
    data = panel[(panel.id > 130) | (panel.t == 0)]
    one, other = (
        pq.PanelQR("y ~ x", d, "id").select(pq.L1(), "cv", lams=LAMS, n_jobs=jobs).curve
        for d, jobs in ((data, 1), (data[::-1], 2))
    )
    assert np.isfinite(one.criterion).all()
    assert one.equals(other)


@pytest.mark.parametrize("sigma", [0.5, 1, 2])
def test_lamarche_is_half_the_ratio_of_scales_at_the_gaussian_median(sigma):
    data = pq.simulate.Design(n=2000, T=8).draw(0)
    model = pq.PanelQR("y ~ x", data.assign(y=data.y + (sigma - 1) * data.effect), "id")
    assert model.select(pq.L1(), "lamarche").lam == pytest.approx(1 / (2 * sigma), rel=0.1)


def test_lamarche_chooses_the_same_penalty_from_any_multiple(panel):
    model = pq.PanelQR("y ~ x", panel, "id")
    one, four = (model.select(pq.L1(lam), "lamarche") for lam in (1, 4))
    assert four.fit.penalty.lam == pytest.approx(one.lam) == 4 * four.lam


def test_lamarche_for_another_penalty_compares_bootstrap_variances(panel):
    model = pq.PanelQR("y ~ x", panel, "id")
    choice = model.select(pq.L2(), "lamarche", lams=[0.1, 1], reps=15, seed=2)
    low, high = (
        model.fit(pq.L2(lam)).bootstrap(15, seed=2).std_errors.iloc[1, 0] for lam in (0.1, 1)
    )
    assert_allclose(choice.curve.criterion, [1, (high / low) ** 2])
    assert choice.fit.penalty.lam == choice.lam == choice.curve.criterion.idxmin()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "aic"}, "'cv', 'bic', 'lamarche'"),
        ({"by": "bic", "folds": 3}, 'belongs to by="cv"'),
        ({"by": "cv", "reps": 9}, 'to by="lamarche"'),
        ({"by": "cv", "folds": 1}, "at least 2"),
    ],
)
def test_an_option_of_another_rule_is_refused(panel, options, message):
    with pytest.raises(pq.DataError, match=message):
        pq.PanelQR("y ~ x", panel, "id").select(pq.L1(), **options)


def test_lamarche_has_a_formula_for_a_weighted_fit():
    data = pq.simulate.Design(n=1500, T=20).draw(0)
    data["even"], data["uneven"] = 3.0, 1 + 2 * (data.t % 2)
    plain, even, uneven = (
        pq.PanelQR("y ~ x", data, "id", weights=w).select(pq.L1(), "lamarche")
        for w in (None, "even", "uneven")
    )
    assert even.lam == pytest.approx(3 * plain.lam)
    assert uneven.lam == pytest.approx(plain.lam * (1 + 9) / (1 + 3), rel=0.05)  # Σc² / Σc
    assert "formula" in repr(uneven)


def test_the_bic_refuses_another_loss(panel):
    with pytest.raises(pq.DataError, match=r'For Expectile\(\), use by="cv"'):
        pq.PanelQR("y ~ x", panel, "id", loss=pq.Expectile()).select(pq.L1(), "bic")


@pytest.mark.filterwarnings("ignore:The choice is at the edge")
@pytest.mark.parametrize("progress", [True, False])
def test_long_choices_and_tests_show_a_bar_only_if_asked(panel, monkeypatch, progress):
    shown = []

    def bar(*, disable=False, **options):
        shown.append(not disable)
        return tqdm(disable=True)

    monkeypatch.setattr("tqdm.tqdm", bar)
    model, lams = pq.PanelQR("y ~ x", panel, "id"), np.linspace(0.1, 1, 14)
    for options in ({"by": "cv"}, {"by": "bic"}, {"by": "lamarche", "reps": 5}):
        model.select(pq.L1(), lams=lams, progress=progress, **options)
    model.fit(pq.L1(0.5)).test_shrinkage_bias(reps=9, progress=progress)
    assert shown == [progress] * 4


@pytest.mark.parametrize("lams", [None, [0.5, 1, 2]], ids=str)
@pytest.mark.parametrize("penalty", [pq.L1(on="id:t"), pq.L2(on="id:t")], ids=repr)
def test_bic_serves_a_model_whose_unpenalized_fit_is_exact(panel, penalty, lams):
    choice = pq.PanelQR("y ~ x | id:t", panel, "id", "t").select(penalty, "bic", lams=lams)
    loss, df = choice.curve.loc[choice.lam, ["loss", "df"]]
    N = len(panel)
    assert df - 24 < (N - 24) / 2  # beside the 24 free effects
    assert choice.curve.criterion.min() == pytest.approx(np.log(loss / N) + df * np.log(N) / 2 / N)


def test_bic_refuses_candidates_that_all_fit_exactly(panel):
    with pytest.raises(pq.DataError, match="fits too many rows exactly"):
        pq.PanelQR("y ~ x | id:t", panel, "id", "t").select(pq.L1(on="id:t"), "bic", lams=[0, 0.01])


def test_a_mean_loss_is_a_mean_over_the_training_rows_and_scores_every_fold_alike():
    data = pq.simulate.Design(n=20, T=5).draw(0)
    mean = pq.CustomLoss(lambda r, tau: (cp.abs(r) / 2 + (tau - 0.5) * r) / r.size)
    lams = np.array([0.1, 0.4, 2])
    by_sum = pq.PanelQR("y ~ x", data, "id").select(pq.L2(), lams=lams)
    by_mean = pq.PanelQR("y ~ x", data, "id", loss=mean).select(pq.L2(), lams=lams / 80)
    assert_allclose(100 * by_mean.curve.criterion, by_sum.curve.criterion, rtol=1e-4)
