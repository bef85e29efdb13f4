"""Terms after the bar sort the rows into labelled levels."""

import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pqr_cvx as pq


def factors(formula, data, **options):
    panel = pq.PanelQR(formula, data, **options).panel
    return panel, {factor.name: factor for factor in panel.factors}


def test_each_kind_of_term_labels_its_rows(panel):
    formula = "y ~ x | id + kind + region^t + id[np.log(w)] + region"
    made, by_name = factors(formula, panel.sample(frac=1, random_state=0))
    assert list(by_name) == ["kind", "region^t", "id[np.log(w)]", "region"]
    assert [factor.nested for factor in made.factors] == [False, False, True, False]
    kind, cells, slopes, _ = made.factors
    assert kind.labels.tolist() == ["a", "b", "c"]
    assert_array_equal(kind.labels[kind.codes], made.column("kind"))
    pairs = list(zip(made.column("region"), made.column("t"), strict=True))
    assert cells.labels[cells.codes].tolist() == pairs
    assert (cells.labels.names, cells.labels.tolist()) == (["region", "t"], sorted(set(pairs)))
    assert slopes.slope == "np.log(w)"
    assert_allclose(slopes.values, np.log(made.column("w")))


def test_a_slope_is_spelt_as_among_the_terms(panel):
    data = panel.rename(columns={"x": "the x", "kind": "a|b + c"})
    formula = "y ~ `the x` + I(v**2) | id[`the x`] + `a|b + c`[I(v**2)]"
    made, by_name = factors(formula, data)
    assert list(by_name) == ["id[the x]", "a|b + c[I(v**2)]"]
    assert tuple(factor.slope for factor in made.factors) == made.terms[1:]


def test_the_entity_is_the_first_name_unless_one_is_given(panel):
    first, given = (pq.PanelQR("y ~ x | kind + id", panel, entity=e).sample for e in (None, "id"))
    assert (first.entity, first.panel.factors[0].name) == ("kind", "id")
    assert (given.entity, given.panel.factors[0].name) == ("id", "kind")


def test_a_pooled_model_takes_every_term_but_the_individuals_own(panel):
    barred, dummies = (pq.PooledLS(f"y ~ x {t}", panel, "id").fit() for t in ("| t", "+ C(t)"))
    assert_allclose(barred.params.loc["x"], dummies.params.loc["x"])
    with pytest.raises(pq.DataError, match="PanelQR"):
        pq.QuantReg("y ~ x | id", panel, "id")


@pytest.mark.parametrize("column", ["kind", "t", "v"])
def test_a_missing_level_or_slope_drops_its_row(panel, column):
    holed = panel.assign(**{column: panel[column].mask(panel.index == 9)})
    sample = pq.PanelQR("y ~ x | id + kind:t[v]", holed).sample
    assert sample.missing_rows == 1
    assert 9 not in sample.panel.source.positions


def test_periods_are_in_order_of_time(panel):
    names = ["one", "two", "three", "four", "five", "six", "seven"]
    for held in (pd.Categorical.from_codes(panel.t, names, ordered=True), (panel.t + 7).map(str)):
        made, by_name = factors("y ~ x | id + when", panel.assign(when=held), time="when")
        assert_array_equal(by_name["when"].codes, made.column("t"))


def test_rows_that_differ_only_after_the_bar_have_one_order(panel):
    tied = panel.assign(y=1.0, x=panel.x > 0, v=panel.v.round())
    one, other = (
        factors("y ~ x | id + kind + region[v]", tied.sample(frac=1, random_state=seed))[0].factors
        for seed in (1, 2)
    )
    assert_array_equal(one[0].codes, other[0].codes)
    assert_array_equal(one[1].values, other[1].values)


def test_a_new_level_is_treated_as_a_new_individual(panel):
    sample = pq.PanelQR("y ~ x | id + kind:region + id[v]", panel).sample
    new = panel.head(3).assign(kind=["a", "new", None], v=[2.0, 3.0, 4.0])
    with pytest.raises(pq.DataError, match=r"kind:region = \('new', 'N'\) was not in the fitted"):
        sample.new_rows(new, "raise", effects=True)
    assert sample.new_rows(new, "nan", effects=True).usable.tolist() == [True, False, False]
    rows = sample.new_rows(new, "zero", effects=True)
    assert rows.usable.tolist() == [True, True, False]
    known = sample.panel.factors[0].labels.get_loc(("a", "N"))
    assert rows.factors["kind:region"][0].tolist() == [known, -1, -1]
    assert rows.factors["id[v]"][1].tolist() == [2, 3, 0]


SELECTIONS = {
    "whole": lambda p: p,
    "draw": lambda p: p.take(np.array([3, 3, 1, 7])),
    "fold": lambda p: p.keep(p.place != 1),
    "reweighted": lambda p: p.reweighted(1.0 + p.entity % 3),
}


@pytest.mark.parametrize("select", SELECTIONS.values(), ids=SELECTIONS)
def test_an_added_block_groups_the_rows_of_any_panel(panel, select):
    before = select(pq.PanelQR("y ~ x | id + kind", panel, time="t").panel)
    after = before.with_block("trend", before.entity, slope=before.period)
    after = after.with_block("cell", (after.entity, after.period))
    kind, trend, cell = after.factors
    assert_array_equal(after.X, before.X)
    assert_array_equal(after.original.weights, before.original.weights)
    assert_array_equal(trend.values, before.period)
    assert cell.labels[cell.codes].tolist() == list(zip(before.entity, before.period, strict=True))
    for each in (after, after.original):
        assert_array_equal(each.by(trend).per_entity("id"), before.entities)
        assert_array_equal(each.by(cell).per_entity("y"), before.y)
        assert_array_equal(each.by(kind).per_entity("kind"), kind.labels)
    twice = after.take(np.array([2, 2]))
    assert_array_equal(twice.by(twice.factors[1]).per_entity("id"), before.entities[[2, 2]])


def test_an_added_block_needs_a_new_name_and_a_value_for_each_row(panel):
    made = pq.PanelQR("y ~ x | id + kind", panel).panel
    with pytest.raises(pq.DataError, match="already has a block named 'kind'"):
        made.with_block("kind", made.entity)
    with pytest.raises(pq.DataError, match=r"levels of g must be \d+ labels"):
        made.with_block("g", made.entity[1:])
    with pytest.raises(pq.DataError, match=r"slope of g must be \d+ finite numbers"):
        made.with_block("g", made.entity, slope=made.y * np.nan)


REFUSED = {
    "y ~ x |": "Cannot read '' after the bar",
    "y ~ x | id + C(t)": "Cannot read 'C(t)' after the bar",
    "y ~ x | id + kind*t": "a:b for each cell",
    "y ~ x | id | t": "one bar",
    "y ~ x + (1 | id)": "one bar at the end",
    "y ~ x | id | v ~ z": "[d ~ z]",
    "y ~ x | id + kinds": "Did you mean 'kind'?",
    "y ~ x | id + t:kind + kind^t": "kind^t repeats t:kind",
    "y ~ x | id + t:t": "one column twice",
    "y ~ x | id[x, v]": "g[x] + g[z]",
    "y ~ x | id[x + v]": "g[x] + g[z]",
    "y ~ x | id[x**2]": "I(x**2)",
    "y ~ x | id[kind]": "The slope in id[kind] must be one numeric column",
    "y ~ x | id + y": "y is the outcome",
    "y ~ x | id + effects": "Rename the column",
}


@pytest.mark.parametrize(("formula", "message"), REFUSED.items(), ids=list(REFUSED))
def test_nonsense_after_the_bar_is_explained(panel, formula, message):
    with pytest.raises(pq.DataError, match=re.escape(message)):
        pq.PanelQR(formula, panel)
