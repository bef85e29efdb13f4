"""Whatever the order, index, labels and holes, the entrance keeps every complete row intact."""

import numpy as np
import pandas as pd
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import pqr_cvx as pq

quick = settings(derandomize=True, database=None, deadline=None, max_examples=40)


@st.composite
def frames(draw):
    label = st.sampled_from([st.integers(-(2**62), 2**62), st.text("abé_ZÖ7", min_size=1)])
    ids = draw(st.lists(draw(label), min_size=2, max_size=6, unique=True))
    rng = np.random.default_rng(draw(st.integers(0, 10**6)))
    data = pd.DataFrame(
        [(i, t) for i in ids for t in range(rng.integers(3, 9))], columns=["id", "t"]
    )
    N, holes = len(data), draw(st.sampled_from([0, 0.15]))
    data = data.assign(y=rng.integers(3, size=N), x=rng.normal(size=N), w=rng.integers(5, size=N))
    data[["y", "x", "w"]] = data[["y", "x", "w"]].mask(rng.random((N, 3)) < holes)
    data = data.sample(frac=1, random_state=rng).set_axis(rng.integers(4, size=N))
    assume(usable(data).sum() > 2)
    return data.convert_dtypes() if draw(st.booleans()) else data


def usable(data):
    return (data.notna().all(axis=1) & (data.w.fillna(0) > 0)).to_numpy(bool)


@quick
@given(frames(), st.sampled_from(["t", None]))
def test_every_row_is_used_or_counted_and_stays_in_its_place(data, time):
    fit = pq.PanelQR("y ~ x", data, "id", time, weights="w").fit(pq.L1(0.5))
    used = data[usable(data)]
    assert (fit.nobs, fit.dropped_rows) == (len(used), len(data) - len(used))
    assert_array_equal(fit.resids[0.5].notna(), usable(data))
    assert set(fit.effects.index) == set(used.id)
    b = fit.params[0.5]
    by_hand = used.y - b.Intercept - b.x * used.x - fit.effects.loc[used.id].to_numpy()
    assert_allclose(fit.resids[0.5].dropna(), by_hand.to_numpy(float), atol=1e-9)


@quick
@given(frames(), st.sampled_from(["t", None]), st.integers(0, 1000))
def test_the_panel_does_not_depend_on_row_order(data, time, seed):
    one, other = (
        pq.PanelQR("y ~ x", d, "id", time, weights="w").panel
        for d in (data, data.sample(frac=1, random_state=seed))
    )
    for name in ("y", "X", "weights", "sizes", "entities"):
        assert_array_equal(getattr(one, name), getattr(other, name))
