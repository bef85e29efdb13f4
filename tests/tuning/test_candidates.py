"""Choosing among any candidates, repeating the choice, and folds that are blocks of time."""

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import pqr_cvx as pq

pytestmark = pytest.mark.filterwarnings("ignore:The choice is at the edge")
GRID = {(a, b): pq.L1(a) + pq.L2(b) for a in (0, 0.33, 9) for b in (0.01, 0.2)}
FAMILIES = {(kind.__name__, lam): kind(lam) for kind in (pq.L1, pq.L2) for lam in (0.13, 9)}


@pytest.fixture
def model(panel):
    return pq.PanelQR("y ~ x + v", panel, "id", "t", weights="w")


@pytest.mark.parametrize("by", ["cv", "bic"])
def test_a_candidate_scores_as_it_does_along_a_path(model, by):
    along = model.select(pq.L1(), by, lams=[0, 0.33, 1.1])
    keyed = model.select({"none": None, "light": pq.L1(0.33), "heavy": pq.L1(1.1)}, by)
    listed = model.select([None, pq.L1(0.33), pq.L1(1.1)], by)
    for other in (keyed, listed):
        assert_allclose(other.curve.criterion, along.curve.criterion, rtol=1e-5)
        assert other.best == other.curve.criterion.idxmin()
        assert other.fit.objective == pytest.approx(along.fit.objective)


def test_the_plot_suits_the_candidates(model):
    choice = model.select(GRID)
    assert choice.fit.penalty is GRID[choice.best]
    assert_allclose(choice.plot().images[0].get_array(), choice.curve.criterion.unstack().T)
    for candidates in (FAMILIES, list(FAMILIES.values())):
        *families, _ = model.select(candidates).plot().get_legend().get_texts()
        assert [text.get_text()[:2] for text in families] == ["L1", "L2"]
    ticks = model.select({"a $ b $": pq.L1(), "ridge": pq.L2()}).plot().get_yticklabels()
    assert [tick.get_text() for tick in ticks] == [r"a \$ b \$", "ridge"]


def test_a_choice_at_the_edge_says_so(model):
    with pytest.warns(pq.PqrWarning, match="20 is the smallest value tried"):
        choice = model.select(pq.L2(), lams=[20, 40, 80])
    assert choice.at_edge
    assert "edge of the grid" in repr(choice) and "edge of the grid" in str(choice.fit.summary())
    with pytest.warns(pq.PqrWarning, match="0.004 is the largest value tried"):
        model.select(pq.L1(), "lamarche", lams=[0.001, 0.002, 0.004])
    assert not model.select(pq.L1()).at_edge


@pytest.mark.parametrize("by", ["bic", "lamarche"])
def test_the_bootstrap_of_a_choice_repeats_it(model, panel, draw, by):
    lams = [0.07, 0.23, 0.37, 0.51, 0.73, 1.1]
    choice = model.select(pq.L1(), by, lams=lams)
    repeated, held = choice.bootstrap(2), choice.fit.bootstrap(2)
    again = pq.PanelQR("y ~ x + v", draw(panel), "id", weights="w").select(pq.L1(), by, lams=lams)
    assert_allclose(repeated.draws.iloc[-1][1:], again.fit.params[0.5][1:], atol=1e-5)
    assert repeated.params.equals(choice.fit.params) and repeated.penalty is choice.fit.penalty
    assert "repeated in each" in str(repeated) and "held fixed" not in str(repeated)
    assert "held fixed" in str(held)


class Spy(pq.Penalty):
    """Ridge, which notes the (id, t) of the rows that it can see."""

    seen = None

    def expression(self, effects, panel):
        ids = panel.entities[panel.entity]
        self.seen.append(pd.DataFrame({"id": ids, "t": panel.column("t"), "who": panel.entity}))
        return cp.sum_squares(effects)


@pytest.fixture
def seen(monkeypatch):
    monkeypatch.setattr(Spy, "seen", [])
    return Spy.seen


@pytest.mark.parametrize("split", ["random", "time"])
def test_a_penalty_never_sees_held_out_rows(model, panel, seen, split):
    model.select(Spy(), lams=[1], folds=3, split=split)
    everyone = set(zip(panel.id, panel.t, strict=True))
    held = {frozenset(everyone - set(zip(r.id, r.t, strict=True))) for r in seen} - {frozenset()}
    assert sorted(row for fold in held for row in fold) == sorted(everyone)
    runs = [
        pd.DataFrame(fold).groupby(0)[1].agg(lambda t: np.ptp(t) + 1 == len(t)) for fold in held
    ]
    assert pd.concat(runs).all() == (split == "time")


def test_a_draw_holds_out_all_the_copies_of_a_row(model, seen):
    model.select(Spy(), lams=[1], folds=3).bootstrap(2)
    copied = [rows for rows in seen if rows.who.nunique() > rows.id.nunique()]
    assert min(map(len, copied)) < 100
    for rows in copied:
        assert (rows.groupby(["id", "who"]).t.agg(tuple).groupby("id").nunique() == 1).all()


def test_blocks_of_time_keep_every_period_in_training():
    data = pq.simulate.Design(n=20, T=6).draw(0)
    plain, shocked = (
        pq.PanelLS("y ~ x | t", d, "id", "t").select(pq.L2(), lams=[0.5, 2], split="time")
        for d in (data, data.assign(y=data.y + 10 * data.t**2))
    )
    assert_allclose(shocked.curve, plain.curve, rtol=1e-5)


def test_fits_do_not_depend_on_n_jobs(model):
    one, two = (model.path(pq.SCAD(), np.arange(16) / 8, n_jobs=jobs) for jobs in (1, 2))
    assert all(a.effects.equals(b.effects) for a, b in zip(one, two, strict=True))


@pytest.mark.parametrize(("kind", "by"), [(pq.L1, "cv"), (pq.AdaptiveL1, "bic")])
def test_selection_finds_a_strong_signal_among_more_columns_than_rows(kind, by):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(40, 60))).add_prefix("x")
    model = pq.QuantReg(
        "y ~ " + " + ".join(data), data.assign(y=30 * data.x0 - 3 * data.x1 + rng.normal(size=40))
    )
    choice = model.select(kind(on="slopes"), by)
    assert choice.curve.index.min() > 0 and not choice.at_edge
    assert_allclose(choice.fit.params[0.5][1:], np.r_[30, -3, np.zeros(58)], atol=0.8)
    assert choice.fit.zero_slopes > 30


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.select([]), "dict or list of penalties"),
        (lambda m: m.select({"a": 0.5}), "not 0.5"),
        (lambda m: m.select([pq.L1()], lams=[1]), "multiplies one penalty"),
        (lambda m: m.select(pq.L1(), split="year"), "'random', 'time'"),
        (lambda m: m.select(pq.L1(), "bic", split="time"), 'belongs to by="cv"'),
        (lambda m: m.select(pq.L1(), split="time"), "give the model a time="),
        (lambda m: m.select(pq.L2(), "lamarche", lams=[1], reps=3).bootstrap(), "inside every"),
    ],
)
def test_what_cannot_be_meant_is_refused(panel, call, message):
    with pytest.raises(pq.PqrError, match=message):
        call(pq.PanelQR("y ~ x", panel, "id"))
