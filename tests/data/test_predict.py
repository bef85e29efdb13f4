"""New rows are coded as the sample was."""

import re

import numpy as np
import pandas as pd
import pytest
from formulaic.transforms import stateful_transform
from numpy.testing import assert_allclose

import pqr_cvx as pq


def fit(data, terms="x + kind", **options):
    return pq.PanelQR(f"y ~ {terms}", data, "id", quantiles=[0.3, 0.6], **options).fit(pq.L2(0.3))


@pytest.mark.parametrize(
    "terms",
    ["x + v", "kind*x", "C(t)", "C(t) + t:x", "scale(x)", "poly(x, 2)", "bs(x, df=4)", "C(x > 0)"],
)
@pytest.mark.parametrize("effects", ["shared", "by_quantile"])
def test_a_few_old_rows_get_their_fitted_values(panel, terms, effects):
    result, rows = fit(panel, terms, effects=effects), [40, 3]
    predicted = result.predict(panel.drop(columns="y").loc[rows])
    pd.testing.assert_frame_equal(predicted, result.fitted_values.loc[rows])


@pytest.mark.parametrize(
    "term",
    [
        "I(scale(x) + scale(x)**2)",
        "I(center(x)*t + center(x)*v + center(x))",
        "I(scale(center(x)**2) * scale(center(x)**2))",
        "poly(center(x) * center(x), 2)",
        "lag(scale(x) * scale(x))",
    ],
)
def test_a_transform_that_is_repeated_remembers_the_sample_each_time(panel, term):
    result = fit(panel, term, time="t")
    assert_allclose(result.predict(panel[13:16]), result.fitted_values[13:16])


def test_a_stateful_transform_of_the_users_remembers_the_sample(panel):
    @stateful_transform
    def unit(x, _state=None):
        return x / _state.setdefault("largest", x.max())

    result = fit(panel, "I(unit(w) + unit(v))", context={"unit": unit})
    assert_allclose(
        result.panel.X[:, 1].sum(), (panel.w / panel.w.max() + panel.v / panel.v.max()).sum()
    )
    assert_allclose(result.predict(panel[13:16]), result.fitted_values[13:16])


def test_a_function_that_replaces_a_built_in_one_is_checked(panel):
    result = fit(panel, "center(x)", context={"center": lambda x: x - x.median()})
    with pytest.raises(pq.DataError, match="depends on the other rows"):
        result.predict(panel.head(2))


@pytest.mark.parametrize("term", ["lag(diff(y))", "diff(lag(y))", "lag(y - lag(y))"])
def test_a_forecast_needs_no_outcome_in_its_own_period(panel, term):
    result, y = pq.PanelLS(f"y ~ {term}", panel, "id", "t").fit(), panel.y[panel.id == 107]
    intercept, slope = result.params["mean"]
    expected = intercept + result.effects[107] + slope * (y.iloc[-1] - y.iloc[-2])
    assert_allclose(result.predict(pd.DataFrame({"id": [107], "t": [len(y)]})), [[expected]])


def test_a_difference_needs_its_variable_in_the_new_rows(panel):
    with pytest.raises(pq.DataError, match="no column 'x'"):
        fit(panel, "diff(x)", time="t").predict(panel[["id", "t"]])


def test_individual_means_are_those_of_the_sample(panel):
    result = fit(panel, "x + z", correlated=True)
    assert_allclose(result.predict(panel.loc[[40]]), result.fitted_values.loc[[40]])
    twin = panel[panel.id == 107]
    expected = result.fitted_values.loc[twin.index] - result.effects[107]
    assert_allclose(result.predict(twin.assign(id=-1), unseen="zero"), expected)


def test_a_new_individual_needs_an_explicit_choice(panel):
    result, new = fit(panel), pd.DataFrame({"id": [100, 5], "x": 2.0, "kind": "b"})
    with pytest.raises(pq.DataError, match=r'id = 5 was not in the fitted sample.*unseen="zero"'):
        result.predict(new)
    pooled = result.params.T @ [1, 2, 1, 0]
    assert_allclose(result.predict(new, unseen="zero"), [pooled + result.effects[100], pooled])
    assert result.predict(new, unseen="nan")[0.3].isna().tolist() == [False, True]


def test_a_known_id_held_as_text_is_not_taken_for_a_new_one(panel):
    with pytest.raises(pq.DataError, match="'100' is in the fitted sample with another type"):
        fit(panel).predict(panel.astype({"id": str}), unseen="zero")


@pytest.mark.parametrize(
    ("terms", "column", "value"), [("kind", "kind", "d"), ("C(t)", "t", 9), ("C(t) + t:x", "t", 9)]
)
def test_a_new_category_is_never_coded_as_the_base(panel, terms, column, value):
    result, new = fit(panel, terms), panel.head(2).copy()
    new.loc[1, column] = value
    for unseen in ("raise", "zero"):
        with pytest.raises(pq.DataError, match=rf'{column} has the value .?{value}.*unseen="nan"'):
            result.predict(new, unseen=unseen)
    assert_allclose(result.predict(new, unseen="nan"), [result.fitted_values.loc[0], [np.nan] * 2])


def test_a_category_may_come_back_as_plain_numbers(panel):
    result = fit(panel.astype({"t": "category"}), "t")
    for dtype in (int, float):
        assert_allclose(result.predict(panel.astype({"t": dtype})), result.fitted_values)


def test_an_incomplete_row_gets_nan(panel):
    new = panel.head(4).assign(
        x=[1, np.nan, 1, 1], kind=["a", "a", None, "a"], id=[100] * 3 + [None]
    )
    assert fit(panel).predict(new)[0.3].isna().tolist() == [False, True, True, True]


@pytest.mark.parametrize(
    "term", ["I(x - x.mean())", "I(t / t.max())", "I(x / x.size)", "x.rank()", "I(x * (x @ v))"]
)
def test_a_term_that_pools_rows_is_not_recomputed_on_new_ones(panel, term):
    with pytest.raises(pq.DataError, match=f"{re.escape(term)} depends on the other rows"):
        fit(panel, term).predict(panel.head(2))


def test_an_unidentified_coefficient_predicts_nothing(panel):
    result = pq.PanelQR("y ~ x + z", panel, "id").fit(pq.L1(0))
    assert_allclose(result.predict(panel), result.fitted_values)
    assert result.predict(panel.assign(z=panel.z + 1)).isna().all(axis=None)


def test_a_pooled_fit_needs_no_ids(panel):
    result = pq.QuantReg("y ~ x", panel, "id").fit()
    assert_allclose(result.predict(pd.DataFrame({"x": [2]})), [[1, 2] @ result.params])


def test_a_natural_spline_beside_an_intercept_is_the_same_curve_as_without_one(panel):
    with_intercept, without = (
        pq.PooledLS(f"y ~ {start} + cr(x, df=4)", panel).fit() for start in ("1", "0")
    )
    grid = pd.DataFrame({"x": [-9.0, -7.0, -5.0, 0.0]})
    curve = with_intercept.predict(grid).to_numpy()
    assert with_intercept.params.shape == without.params.shape == (4, 1)
    assert_allclose(curve, without.predict(grid))
    assert_allclose(curve[0] - curve[1], curve[1] - curve[2])  # it is linear beyond the data
