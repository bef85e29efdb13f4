"""The other studies against their published values, to the precision of a short run."""

import itertools

import numpy as np
import pandas as pd
import pytest


def test_koenker_has_the_36_cells(reproduce):
    cells = pd.read_csv(reproduce("koenker") / "tables.csv")
    estimators = ["LS", "PLS", "LSFE", "QR", "PQR", "QRFE"]
    keys = itertools.product(["location", "scale"], ["normal", "t3", "chi2"], estimators)
    assert list(zip(cells.model, cells.errors, cells.estimator, strict=True)) == list(keys)
    values = ["bias", "bias_se", "rmse", "rmse_se", "published_bias", "published_rmse"]
    assert np.isfinite(cells[values]).all(axis=None)
    assert not cells.failures.any()


def test_koenker_agrees_to_monte_carlo_error(reproduce):
    cells = pd.read_csv(reproduce("koenker") / "tables.csv")
    assert ((cells.bias - cells.published_bias).abs() < 4 * cells.bias_se).all()
    # An RMSE from R replications has a relative standard error of 1 / sqrt(2R) or more.
    assert (np.abs(np.log(cells.rmse / cells.published_rmse)) < 4 / np.sqrt(2 * cells.reps)).all()
    assert (cells.rmse / cells.published_rmse).median() == pytest.approx(1, abs=0.15)


def test_l1_reaches_zero_and_l2_never_does(reproduce):
    paths = pd.read_csv(reproduce("koenker") / "shrinkage.csv")
    last = paths[paths.lam == paths.groupby("penalty").lam.transform("max")]
    zeros = (last.effect.abs() < 1e-6).groupby(last.penalty).sum()
    assert zeros.to_dict() == {"L1": 50, "L2": 0}


def test_shrinkage_biases_the_slope_only_when_effects_correlate_with_x(reproduce):
    sweep = pd.read_csv(reproduce("koenker") / "lambda_and_T.csv")
    biased = sweep.bias.abs() > 3 * sweep.bias_se
    assert biased.tolist() == ((sweep.rho > 0) & (sweep.lam > 0)).tolist()


def test_canay_agrees_to_monte_carlo_error(reproduce):
    table = pd.read_csv(reproduce("canay") / "table.csv")
    assert table["T"].tolist() == [5, 10, 20]
    for name in ("relative_bias", "mse"):
        assert ((table[name] - table[f"published_{name}"]).abs() < 3 * table[f"{name}_se"]).all()


def test_grouped_finds_three_groups_in_long_panels(reproduce):
    table = pd.read_csv(reproduce("grouped", "--reps", "6") / "table.csv")
    assert len(table) == 12
    assert table.set_index(["T", "statistic"]).ours[60, "three_groups"] > 0.8
    rmse = table[table.statistic.str.startswith("rmse")]
    assert (rmse.ours / rmse.published).between(0.4, 2).all()


def test_lasso_beats_ridge_on_sparse_effects(reproduce):
    table = pd.read_csv(reproduce("penalties", "--reps", "2") / "penalties.csv")
    assert len(table) == 2 * 2 * 4 * 7  # targets, T, distributions, penalties
    rmse = table.query("target == 'effects' and effects == 'sparse'").pivot(
        index="T", columns="penalty", values="rmse"
    )
    assert (rmse["ℓ1"] < 0.8 * rmse[["ℓ2", "No penalty"]].min(axis=1)).all()


def test_pooling_overstates_the_union_premium(reproduce):
    frame = pd.read_csv(reproduce("estimators") / "union_premium.csv")
    premium = frame.pivot(index="quantile", columns="estimator", values="estimate")
    assert set(premium) == {"Pooled", "Fixed effects", "ℓ1", "ℓ2", "Canay", "Grouped"}
    assert premium.gt(0).all(axis=None)
    assert (premium.idxmax(axis=1) == "Pooled").all()
    stated = frame[frame.estimator.isin(["ℓ1", "ℓ2", "Grouped"])]
    assert stated.setting.str.startswith("λ = ").all()


def test_moments_agree_to_monte_carlo_error(reproduce):
    table = pd.read_csv(reproduce("moments") / "paper.csv")
    assert len(table) == 8
    assert ((table.bias - table.published_bias).abs() < 3 * table.bias_se).all()
    assert (table.sd / table.published_sd).between(0.6, 1.5).all()


def test_only_shared_effects_stay_biased_where_spreads_differ(reproduce):
    table = pd.read_csv(reproduce("moments") / "comparison.csv")
    bias = table.query("case == 'level and spread' and T == 20").set_index("estimator").bias.abs()
    assert (bias[["Shared effects", "Canay"]] > 0.3).all()
    assert (bias[["Moments", "Effects by quantile", "Shared, with means"]] < 0.2).all()


def test_the_refit_has_less_bias_than_the_nuclear_norm_and_two_way_effects(reproduce):
    bias = pd.read_csv(reproduce("interactive") / "table.csv").set_index("estimator").bias
    assert abs(bias["InteractiveQR"]) < 0.15 < bias["Nuclear norm"] < bias["Two-way effects"]
