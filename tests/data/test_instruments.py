"""``[d ~ z]`` puts d last among the columns, and z apart."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose

import pqr_cvx as pq
from pqr_cvx.data.sample import build


def test_endogenous_columns_come_last_and_instruments_follow_their_rows(panel):
    formula = "y ~ [v + lag(y) ~ np.log(w) + lag(x, 2)] + x + x:z | id + kind"
    sample = build(formula, panel[::-1], time="t", effects=True, correlated=["x"])
    source, by_id = sample.panel.source, panel.groupby("id")
    expected = panel.assign(y1=by_id.y.shift(), x2=by_id.x.shift(2), logw=np.log(panel.w)).dropna()
    assert source.terms == ("Intercept", "x", "x:z", "mean(x)", "v", "lag(y)")
    assert (source.endogenous, sample.averaged) == ((4, 5), (3,))
    assert (sample.instrument_terms, sample.lagged_outcome) == (
        ("np.log(w)", "lag(x, 2)"),
        ("lag(y)",),
    )
    assert_allclose(source.X[:, 4:], expected[["v", "y1"]])
    assert_allclose(source.instruments, expected[["logw", "x2"]])


def test_dropping_columns_keeps_every_position_in_step(panel):
    formula = "y ~ x + z + kind:w + [v ~ cost]"
    whole = build(formula, panel, entity="id", effects=True, correlated=["x"])
    sample = whole.without([2]).without([3])
    source = sample.panel.source
    assert sample.dropped_terms == ("z", "kind[b]:w")
    named = [
        source.terms[j] for j in (*source.reference_columns, *sample.averaged, *source.endogenous)
    ]
    assert named == ["kind[a]:w", "mean(x)", "v"]
    assert_allclose(sample.panel.design, source.X @ source.basis, atol=1e-12)
    new = sample.new_rows(panel.drop(columns=["y", "cost"]), "raise", effects=True)
    assert_allclose(new.X[source.positions], source.X)


def test_categorical_instruments_leave_out_a_base(panel):
    sample = pq.InstrumentalQR("y ~ x + [v ~ kind + kind:x]", panel).sample
    assert sample.instrument_terms == ("kind[T.b]", "kind[T.c]", "kind[T.b]:x", "kind[T.c]:x")


@pytest.mark.parametrize(
    "terms", ["z + [v + v:z ~ w + w:z]", "lag(v) + [v ~ w]", "[lag(y) ~ diff(lag(y))]"]
)
def test_exogenous_parts_of_an_endogenous_term_stay_exogenous(panel, terms):
    model = pq.InstrumentalQR(f"y ~ {terms}", panel, "id", "t", effects="none")
    assert model.panel.source.endogenous[-1] == len(model.panel.terms) - 1


REFUSED = {
    "y ~ x + [v + w ~ z]": "1 cannot identify v and w",
    "y ~ x + [x ~ z]": "x is both an exogenous regressor and an endogenous regressor",
    "y ~ x + [v ~ x]": "x is both an exogenous regressor and an excluded instrument",
    "y ~ x + [v ~ y]": "y is both the outcome and an excluded instrument",
    "y ~ z + v:z + [v ~ w]": "[v + v:z ~ w + w:z]",
    "y ~ I(v**2) + [v ~ w]": "[v + I(v ** 2) ~ w + I(w ** 2)]",
    "y ~ w:kind + [np.log(w) ~ z]": "np.log(w) is endogenous, so w:kind cannot be exogenous",
    "y ~ x + [v ~ z] | kind[v]": "the slopes in kind[v] cannot be instrumented",
    "y ~ [x ~ w] + [v ~ z]": "one bracket",
    "y ~ x + [v ~ 1]": "Cannot read [v ~ 1]",
    "y ~ x + [v]": "Cannot read [v]",
    "y ~ x + (v ~ z)": "[d ~ z]",
    "y ~ x + v ~ z": "[d ~ z]",
    "y ~ x:[v ~ z]": "Cannot read",
}


@pytest.mark.parametrize(("formula", "message"), REFUSED.items(), ids=list(REFUSED))
def test_misplaced_instruments_are_explained(panel, formula, message):
    with pytest.raises(pq.DataError, match=re.escape(message)):
        pq.InstrumentalQR(formula, panel)
