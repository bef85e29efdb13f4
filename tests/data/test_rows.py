"""Ids, row order, missing values and the shape of the panel."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pqr_cvx as pq


def fit(data, formula="y ~ x + v", time="t", **options):
    model = pq.PanelQR(formula, data, "id", time, quantiles=[0.3, 0.6], **options)
    return model.fit(pq.L1(0.37))


IDS = {
    "text": lambda i: "person " + i.astype(str),
    "digits": lambda i: i.astype(str).astype(object),
    "float": lambda i: i + 0.5,
    "negative": lambda i: -i,
    "long": lambda i: i + 2**60,
    "nullable": lambda i: i.astype("Int64"),
    "arrow": lambda i: i.astype("int64[pyarrow]"),
    "unused levels": lambda i: pd.Categorical(i, range(400, 0, -1)),
    "tuple": lambda i: [(k % 2, k) for k in i],
}


@pytest.mark.parametrize("relabel", IDS.values(), ids=IDS)
def test_ids_are_labels(panel, relabel):
    relabelled = panel.assign(id=relabel(panel.id))
    plain, other = fit(panel).bootstrap(5), fit(relabelled).bootstrap(5)
    assert_allclose(other.params, plain.params, atol=1e-6)
    assert_allclose(other.std_errors, plain.std_errors, atol=1e-5)
    effects = other.effects.to_dict()
    assert len(effects) == 24
    assert_allclose([effects[i] for i in relabelled.id], plain.effects[panel.id], atol=1e-5)
    assert_allclose(other.predict(relabelled), plain.fitted_values, atol=1e-5)


@pytest.mark.parametrize("respell", [lambda i: i, lambda i: f"{i} "])
def test_one_id_spelt_two_ways_is_refused(panel, respell):
    panel["id"] = [str(i) if t else respell(i) for i, t in zip(panel.id, panel.t, strict=True)]
    with pytest.raises(pq.DataError, match=r"id holds both .*100.* and '100'"):
        fit(panel)


@pytest.mark.parametrize("time", ["year", None])
def test_row_order_changes_neither_estimates_nor_standard_errors(wages, time):
    wages = wages.head(480)
    orders = (wages, wages.sort_values("year"), wages.sample(frac=1, random_state=0))
    first, *others = (
        pq.PanelQR("lwage ~ union + exper", data, "nr", time).fit(pq.L1(0.5)).bootstrap(8, seed=3)
        for data in orders
    )
    for other in others:
        assert_array_equal(other.params, first.params)
        assert_array_equal(other.std_errors, first.std_errors)
        assert_array_equal(other.resids.sort_index(), first.resids)


def test_an_individual_with_no_outcome_is_dropped_and_counted(panel):
    gone = panel.id == 107
    result = fit(panel.assign(y=panel.y.mask(gone)))
    assert_array_equal(result.params, fit(panel[~gone]).params)
    assert (result.nobs, result.dropped_rows, result.n_entities) == (len(panel) - 4, 4, 23)
    assert 107 not in result.effects.index
    assert "4 rows with missing values, 1 individual with no row left" in str(result.summary())


def test_only_the_columns_in_use_can_lose_a_row(panel):
    result = fit(panel.assign(z=np.nan, kind=None))
    assert (result.nobs, result.dropped_rows) == (len(panel), 0)


@pytest.mark.parametrize("column", ["id", "t", "y", "x", "kind", "w"])
def test_a_missing_value_drops_its_row_alone(panel, column):
    holed = panel.assign(**{column: panel[column].mask(panel.index == 9)})
    result, clean = (fit(data, "y ~ x + kind", weights="w") for data in (holed, panel.drop(9)))
    assert result.dropped_rows == 1
    assert_allclose(result.params, clean.params)
    assert np.flatnonzero(result.resids.isna().any(axis=1)).tolist() == [9]


@pytest.mark.parametrize("dtype", [object, "string", "category"])
@pytest.mark.parametrize("column", ["id", "kind"])
def test_blank_text_is_missing_as_in_stata(panel, column, dtype):
    text = panel[column].astype(str).mask(panel.index == 9, "").mask(panel.index == 30, " ")
    result = fit(panel.assign(**{column: text.astype(dtype)}), "y ~ x + kind")
    assert (result.dropped_rows, result.n_entities) == (2, 24)
    assert_allclose(result.params, fit(panel.drop([9, 30]), "y ~ x + kind").params, atol=1e-6)


def test_outputs_line_up_with_a_duplicated_index(panel):
    data = panel.sample(frac=1, random_state=1).set_axis(np.arange(len(panel)) % 3)
    result = fit(data)
    b = result.params[0.3]
    by_hand = b.Intercept + b.x * data.x + b.v * data.v + result.effects[data.id].to_numpy()
    assert result.fitted_values.index.equals(data.index)
    assert_allclose(result.fitted_values[0.3], by_hand)
    assert_allclose(result.resids[0.3], data.y - by_hand, atol=1e-12)


def test_gaps_and_individuals_seen_once_work(panel, lp):
    data = panel[(panel.t != 1) & ((panel.id % 4 > 0) | (panel.t == 0))]
    assert data.groupby("id").size().min() == 1
    assert fit(data).objective == pytest.approx(lp(data, ["x", "v"], [0.3, 0.6], lam=0.37)[0])
    free = pq.PanelQR("y ~ x + v", data, "id", "t").fit()
    assert free.objective == pytest.approx(lp(data, ["x", "v"], [0.5], lam=0)[0])


def test_a_cross_section_is_not_a_panel(panel):
    with pytest.raises(pq.DataError, match="Each id has one row"):
        pq.PanelQR("y ~ x", panel[panel.t == 0], "id").fit()


def test_a_repeated_pair_is_shown(panel):
    with pytest.raises(pq.DataError, match="id = 107 has more than one row with t = 2"):
        fit(pd.concat([panel, panel.iloc[[5]]]))


def test_zero_weights_remove_their_rows_and_are_counted(panel):
    gone = (panel.id == 100) | (panel.index == 20)
    result = fit(panel.assign(w=panel.w.mask(gone, 0)), weights="w")
    assert_array_equal(result.params, fit(panel[~gone], weights="w").params)
    assert result.dropped_rows == 4
    assert "4 rows with zero weight, 1 individual with no row left" in str(result.summary())


@pytest.mark.parametrize("bad", [-1.0, np.inf])
def test_weights_must_be_finite_and_not_negative(panel, bad):
    with pytest.raises(pq.DataError, match="weights in w"):
        fit(panel.assign(w=panel.w.mask(panel.index == 3, bad)), weights="w")


def test_an_empty_column_is_named(panel):
    with pytest.raises(pq.DataError, match="v is missing throughout"):
        fit(panel.assign(v=np.nan))


def test_the_frame_is_neither_changed_nor_watched(panel):
    before = panel.copy(deep=True)
    model = pq.PanelQR("y ~ x + C(t)", panel, "id", "t")
    objective = model.fit(pq.L1(weights="cost")).objective
    pd.testing.assert_frame_equal(panel, before)
    panel.loc[:, ["y", "x", "cost"]] = 0.0
    assert model.fit(pq.L1(weights="cost")).objective == objective


def test_period_indexes_the_periods_in_any_part_of_the_panel(panel):
    whole = pq.PanelQR("y ~ x", panel.assign(t=1990 + 5 * panel.t), "id", "t").panel
    part = whole.keep(whole.period > 1).take(np.array([3, 3, 1]))
    assert_array_equal(part.periods[part.period], part.column("t"))
    with pytest.raises(pq.DataError, match="time="):
        _ = pq.PanelQR("y ~ x", panel, "id").panel.periods


def test_a_relabelled_column_follows_its_rows(panel):
    whole = pq.PanelQR("y ~ x", panel, "id").panel
    part = dataclasses.replace(whole, relabelled={"id": -whole.entity}).take(np.array([3, 1]))
    assert part.per_entity("id").tolist() == [-3, -1]
    assert_array_equal(part.column("id"), np.repeat([-3, -1], part.sizes))
