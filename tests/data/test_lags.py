"""A lag is the same individual's earlier period, or missing."""

import pickle
import re

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pqr_cvx as pq


@pytest.fixture
def gappy(panel):
    """Shuffled, with gaps and a missing x."""
    holed = panel.assign(x=panel.x.mask(panel.index == 20))
    return holed.sample(frac=0.9, random_state=0)


def back(data, values, k=1):
    """The values k periods before, found by a join."""
    known = pd.Series(np.asarray(values), pd.MultiIndex.from_arrays([data.id, data.t + k]))
    return known.reindex(pd.MultiIndex.from_arrays([data.id, data.t])).set_axis(data.index)


def sample(formula, data, **options):
    return pq.PanelQR(formula, data, entity="id", time="t", **options).sample


def last_column(made):
    return made.to_rows(made.panel.X[:, -1:], pd.Index(["x"])).x


BY_HAND = {
    "lag(x)": lambda d: back(d, d.x),
    "lag(x, k=2)": lambda d: back(d, d.x, 2),
    "lead(x, 2)": lambda d: back(d, d.x, -2),
    "diff(x)": lambda d: d.x - back(d, d.x),
    "diff(diff(x))": lambda d: d.x - 2 * back(d, d.x) + back(d, d.x, 2),
    "lag(diff(np.log(w)))": lambda d: np.log(back(d, d.w) / back(d, d.w, 2)),
    "np.log(lag(w))": lambda d: np.log(back(d, d.w)),
    "lag(x * lead(v))": lambda d: back(d, d.x) * d.v,
    "lag(scale(v))": lambda d: back(d, (d.v - d.v.mean()) / d.v.std()),
    "lag(x):z": lambda d: back(d, d.x) * d.z,
    "I(lead(v, 4) - v)": lambda d: back(d, d.v, -4) - d.v,
    "C(lag(kind))": lambda d: back(d, (d.kind == "c") * 1.0),
    "lag(kind)": lambda d: back(d, (d.kind == "c") * 1.0),
    "lag(kind == 'c')": lambda d: back(d, (d.kind == "c") * 1.0),
    "C(lag(t))": lambda d: back(d, (d.t == 5) * 1.0),
}


@pytest.mark.parametrize(("term", "by_hand"), BY_HAND.items(), ids=list(BY_HAND))
def test_lags_are_those_of_a_join_in_the_fit_and_in_new_rows(gappy, term, by_hand):
    made, expected = pickle.loads(pickle.dumps(sample(f"y ~ {term}", gappy))), by_hand(gappy)
    assert made.panel.terms[-1].startswith(term)
    assert_allclose(last_column(made), expected, atol=1e-12)
    for rows in (gappy, gappy.iloc[::3]):
        new = made.new_rows(rows, "nan", effects=True)
        assert_allclose(
            np.where(new.usable, new.X[:, -1], np.nan), expected[rows.index], atol=1e-12
        )


def test_the_outcome_can_be_shifted(gappy):
    fit = pq.PanelLS("I(lead(y, 2) - y) ~ v", gappy, "id", "t").fit()
    by_hand = gappy.assign(growth=back(gappy, gappy.y, -2) - gappy.y)
    assert_allclose(fit.params, pq.PanelLS("growth ~ v", by_hand, "id", "t").fit().params)


def test_a_dropped_row_still_gives_its_lag_and_each_loss_has_one_cause(panel):
    data = panel.assign(y=panel.y.mask(panel.index == 4), w=panel.w.mask(panel.index == 8, 0))
    data.loc[14, "x"] = np.nan
    made = sample("y ~ diff(x)", data, weights="w")
    assert (made.missing_rows, made.weightless_rows, made.lagless_rows) == (2, 1, 24 + 1)
    assert_allclose(last_column(made)[[5, 9]], panel.x.diff()[[5, 9]])


def dates(start, frequency):
    return lambda t: pd.date_range(start, periods=7, freq=frequency)[t]


SPACED = {
    "five years": lambda t: 1960 + 5 * t,
    "floats": lambda t: 1990.0 + t,
    "months as fractions": lambda t: (2020.75 + t / 12).astype("float32"),
    "year ends as codes": lambda t: 20201231 + 10_000 * t,
    "months of one year as codes": lambda t: 20200101 + 100 * t,
    "digits": lambda t: (t + 7).astype(str),
    "categories of numbers": lambda t: pd.Categorical(2 * t),
    "ordered names": lambda t: pd.Categorical.from_codes(t, list("gfedcba"), ordered=True),
    "yearly": dates("1999-01-01", "YS"),
    "every five years": dates("1999-12-31", "5YE"),
    "quarterly": dates("2019-07-01", "QS"),
    "monthly": dates("2019-11-01", "MS"),
    "month ends": dates("2019-11-30", "ME"),
    "last working days": dates("2019-11-29", "BME"),
    "weekly": dates("2019-12-15", "W"),
    "daily": dates("2020-02-26", "D"),
    "daily over a change of clocks": lambda t: dates("2020-03-26", "D")(t).tz_localize("CET"),
    "hourly": dates("2020-02-26 21:00", "h"),
    "date objects": lambda t: dates("2019-11-30", "ME")(t).date,
    "arrow dates": lambda t: pd.array(dates("2019-11-30", "ME")(t).date, "date32[pyarrow]"),
    "periods": lambda t: pd.period_range("2019Q3", periods=7, freq="Q")[t],
    "durations": lambda t: pd.to_timedelta(30 * t, unit="D"),
}


@pytest.mark.parametrize("hold", SPACED.values(), ids=SPACED)
def test_the_step_is_the_common_spacing_and_a_period_nobody_has_is_a_gap(gappy, hold):
    data = gappy[gappy.t != 3]
    held = data.assign(t=hold(data.t.to_numpy()))
    made = sample("y ~ lag(v)", held)
    assert_array_equal(last_column(made), back(data, data.v))
    new = made.new_rows(held[data.t == 5].drop(columns="v"), "nan", effects=True)
    assert_array_equal(new.X[:, 1], back(data, data.v)[data.t == 5].fillna(0))


def test_a_polars_frame_has_the_same_lags(gappy):
    made = sample("y ~ lag(kind) + diff(v)", pl.from_pandas(gappy))
    assert_array_equal(made.panel.X, sample("y ~ lag(kind) + diff(v)", gappy).panel.X)


AMBIGUOUS = {
    "202012 and 202101": [202009, 202010, 202011, 202012, 202101, 202102, 202103],
    "20204 and 20211": [20201, 20202, 20203, 20204, 20211, 20212, 20213],
    "2020.4 and 2021.1": [2020.1, 2020.2, 2020.3, 2020.4, 2021.1, 2021.2, 2021.3],
    "20201201 and 20210101": [20200901, 20201001, 20201101, 20201201, 20210101, 20210201, 20210301],
    "1912 and 2001": [1909, 1910, 1911, 1912, 2001, 2002, 2003],
    "1984 and 1987": [1980, 1982, 1984, 1987, 1989, 1991, 1993],
    "1990 to 1991 is one step": [1965, 1970, 1975, 1980, 1985, 1990, 1991],
    "2020-01-03 .* and 2020-01-06": pd.bdate_range("2020-01-01", periods=7),
    "labels such as 'g'": list("abcdefg"),
}


@pytest.mark.parametrize(("message", "periods"), AMBIGUOUS.items(), ids=list(AMBIGUOUS))
def test_ambiguous_spacing_is_refused_only_when_a_lag_needs_it(panel, message, periods):
    data = panel.assign(t=pd.Index(periods)[panel.t])
    assert len(sample("y ~ x", data).panel.y) == len(panel)
    with pytest.raises(pq.DataError, match=f"{message}.*ordered category"):
        sample("y ~ lag(x)", data)


def balanced(periods):
    """Five individuals, each seen in all of these periods."""
    i, order = np.divmod(np.arange(5 * len(periods)), len(periods))
    y, x = np.random.default_rng(0).normal(size=(2, len(i)))
    return pd.DataFrame({"id": i, "t": pd.Index(periods)[order], "y": y, "x": x})


WEEKDAYS = pd.bdate_range("2020-01-01", periods=30)
DAYS = pd.date_range("2020-01-01", periods=40)
HOURS = pd.date_range("2020-01-01", periods=120, freq="h")
MONTHS = pd.period_range("2019-08", periods=30, freq="M")
CALENDARS = {
    "weekdays as periods": WEEKDAYS.to_period("D"),
    "one weekend, as periods": WEEKDAYS[:7].to_period("D"),
    "weekdays and a holiday": WEEKDAYS.delete(13),
    "weekdays as day numbers": (WEEKDAYS - pd.Timestamp("1960-01-01")).days,
    "no Sundays": DAYS[DAYS.day_of_week < 6],
    "trading hours": HOURS[(HOURS.hour >= 9) & (HOURS.hour < 17)],
    "YYMM": MONTHS.strftime("%y%m").astype(int),
    "YYQ": [981, 982, 983, 984, 991, 992],
    "YYMMDD": DAYS.strftime("%y%m%d").astype(int),
}


@pytest.mark.parametrize("periods", CALENDARS.values(), ids=CALENDARS)
def test_a_gap_that_follows_the_calendar_is_refused_and_the_advice_works(periods):
    data = balanced(periods)
    with pytest.raises(pq.DataError, match=r"may be consecutive.*ordered category"):
        sample("y ~ lag(x)", data)
    advised = sample("y ~ lag(x)", data.assign(t=pd.Categorical(data.t, ordered=True)))
    assert_array_equal(last_column(advised), data.groupby("id").x.shift())


SURVEYS = {
    "a long break": [*range(1935, 1940), *range(1946, 1955)],
    "yearly, then every other year": [*range(1988, 1995), *range(1996, 2008, 2)],
    "irregular": [68, 69, 70, 71, 72, 73, 75, 77, 78, 80, 82, 83, 85, 87, 88],
    "two years ten apart": [year for year in range(1980, 2001) if year not in (1985, 1995)],
    "pairs of years": [1981, 1982, 1991, 1992],
}


@pytest.mark.parametrize("years", SURVEYS.values(), ids=SURVEYS)
def test_years_without_a_survey_are_gaps(years):
    data = balanced(years)
    assert_array_equal(last_column(sample("y ~ lag(x)", data)), back(data, data.x))


@pytest.mark.parametrize("months", [[12, 6, 3, 12, 9], [1, 3, 6, 12, 12]])
def test_fiscal_years_that_end_in_different_months_get_advice_that_works(months):
    data = balanced(range(2001, 2007))
    data["t"] = pd.to_datetime({"year": data.t, "month": np.array(months)[data.id], "day": 28})
    with pytest.raises(pq.DataError, match=re.escape('data["t"].dt.year')):
        sample("y ~ lag(x)", data)
    advised = sample("y ~ lag(x)", data.assign(t=data["t"].dt.year))
    assert_array_equal(last_column(advised), data.groupby("id").x.shift())


REFUSED = {
    "lag(x, -1)": "lead() ahead",
    "lag(x, 1.5)": "whole number",
    f"lag(x, {10**21})": "whole number",
    "lag(x, 2:1)": "must run upwards",
    "lag(x, 1:99999999)": "at most 1,000 periods",
    "np.exp(lag(x, 1:2))": "cannot stand inside a function",
    "lag(y, 0:2)": "y is the outcome",
    "lag(x, n=2)": "lag(x, k)",
    "lag(x, 7)": "No row has all the periods that lag(x, 7) would need",
    "lag(kinds)": "Did you mean 'kind'?",
    "diff(kind)": "kind holds categories",
    "lag(poly(v, 2))": "poly(lag(x), 2)",
    "lag(np.log(x))": "lag(np.log(x)) is infinite or undefined",
    "diff(np.log(x))": "diff(np.log(x)) is infinite or undefined",
    "lag(np.roll(x, 1))": "depends on the order of the rows",
}


@pytest.mark.parametrize(("term", "message"), REFUSED.items(), ids=list(REFUSED))
def test_a_lag_that_makes_no_sense_is_explained(panel, term, message):
    with pytest.raises(pq.DataError, match=re.escape(message)):
        sample(f"y ~ {term}", panel)


def test_a_lag_needs_one_row_for_each_period(panel):
    with pytest.raises(pq.DataError, match=r"lag\(x\) needs the periods.*time="):
        pq.PanelQR("y ~ lag(x)", panel, "id")
    with pytest.raises(pq.DataError, match="id = 107 has more than one row with t = 2"):
        sample("y ~ lag(x)", pd.concat([panel, panel.iloc[[5]].assign(y=np.nan)]))
    with pytest.raises(pq.DataError, match=r"More than one row has t = 0.*entity="):
        pq.QuantReg("y ~ lag(x)", panel, time="t")


def test_a_function_in_the_context_is_not_silently_passed_over(panel):
    with pytest.raises(pq.DataError, match=r"lead\(\) is built in"):
        sample("y ~ lead(x)", panel, context={"lead": np.sqrt})


def test_one_time_series_needs_no_entity(panel):
    series = pd.DataFrame({"t": np.arange(len(panel)), "y": panel.y})
    fit = pq.PooledLS("y ~ lag(y)", series[::-1], time="t").fit()
    line = np.polyfit(series.y[:-1], series.y[1:], 1)
    assert_allclose(fit.params["mean"], line[::-1])
    forecast = fit.predict(pd.DataFrame({"t": [len(series)]}))
    assert_allclose(forecast, np.polyval(line, series.y.iloc[-1]))


def test_new_rows_take_lags_from_themselves_and_then_from_the_fitted_frame(panel):
    made, own = sample("y ~ lag(y) + diff(x)", panel), panel[panel.id == 100].set_index("t")
    new = pd.DataFrame({"id": 100, "t": [4, 3, 6, 1], "y": [0, 7, 0, 0], "x": [30, 10, 0, 5]})
    rows = made.new_rows(new, "raise", effects=True)
    assert rows.usable.tolist() == [True, True, False, True]
    expected = [[7, 20], [own.y[2], 10 - own.x[2]], [0, 0], [own.y[0], 5 - own.x[0]]]
    assert_allclose(rows.X[:, 1:], expected)
    with pytest.raises(pq.DataError, match="more than one row with t = 3"):
        made.new_rows(pd.concat([new, new]), "raise", effects=True)
    with pytest.raises(pq.DataError, match=r"t = 3\.5 is not a whole number of steps"):
        made.new_rows(new.head(1).assign(t=3.5), "raise", effects=True)


@pytest.mark.parametrize(
    ("formula", "found"),
    [
        ("y ~ lag(y) + lag(x) + x:lag(y, 2)", ("lag(y)", "x:lag(y, 2)")),
        ("np.log(w) ~ lag(np.log(w)) + lag(np.exp(x))", ("lag(np.log(w))",)),
        ("lead(y, 2) ~ y + x", ("y",)),
        ("diff(y) ~ lag(diff(y)) + lead(y)", ("lag(diff(y))",)),
    ],
)
def test_earlier_values_of_the_outcome_are_recognised(panel, formula, found):
    assert sample(formula, panel).lagged_outcome == found


def test_a_resample_carries_its_lags(gappy):
    by_hand = gappy.assign(before=back(gappy, gappy.y))
    lagged, plain = (
        pq.PanelQR(f"y ~ {term}", by_hand, "id", "t").fit(pq.L2(1)).bootstrap(5, seed=1)
        for term in ("lag(y)", "before")
    )
    assert_allclose(lagged.std_errors, plain.std_errors)


def test_a_range_of_lags_stands_for_each_of_them(panel):
    ranged = sample("y ~ lag(np.exp(x), 0:1) + lead(v, k=1:2):w", panel).panel
    listed = "y ~ lag(np.exp(x), 0) + lag(np.exp(x), 1) + lead(v, 1):w + lead(v, 2):w"
    assert ranged.terms == sample(listed, panel).panel.terms
    assert_array_equal(ranged.X, sample(listed, panel).panel.X)


def test_a_range_names_its_lags_in_a_penalty(panel):
    model = pq.QuantReg("y ~ lag(x, 0:2)", panel, "id", "t", quantiles=0.5)
    params = model.fit(pq.L1(1e3, on="lag(x, 1:2)")).params[0.5]
    assert params.index[params == 0].tolist() == ["lag(x, 1)", "lag(x, 2)"]
