"""A newcomer's mistakes each get a message that names the way out."""

import cvxpy as cp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import pqr_cvx as pq

DATA = pq.simulate.Design(n=8).draw(0)


def model(formula="y ~ x | id + t", **options):
    return pq.PanelQR(formula, DATA, quantiles=[0.25, 0.75], **options)


def with_loss(function):
    return model(loss=pq.CustomLoss(function))


MISTAKES = {
    "write 0.95 and not 0.05": lambda: model().fit().bootstrap(3).conf_int(0.05),
    "drop_absorbed must be True or False": lambda: model(drop_absorbed="no"),
    "n_jobs is a number of workers": lambda: model().fit().bootstrap(3, n_jobs=0),
    "with the brackets": lambda: pq.simulate.run(pq.simulate.Design, {"L1": pq.L1()}, 2),
    "Several fits go together": lambda: pq.table(model().fit(), model().fit()),
    "takes no solver": lambda: pq.LocationScale("y ~ x", DATA).fit(solver="highs"),
    "no block .year.": lambda: model(constraints=lambda v: [v.blocks["year"] >= 0]).fit(),
    "both name t": lambda: model(entity="t", time="t"),
    "identifies individuals": lambda: model("y ~ x | t", time="t"),
    "a column for each quantile": lambda: model().fit(
        pq.Custom(lambda a: cp.quad_form(a, np.eye(5)), on="t")
    ),
    "a function of .r, tau.": lambda: with_loss(lambda r: cp.abs(r)),
    "must rise for large residuals": lambda: with_loss(lambda r, tau: tau * cp.pos(r)),
    "of either sign": lambda: with_loss(lambda r, tau: tau * cp.pos(r) - (tau - 1) * cp.pos(r)),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises(pq.PqrError, match=message):
        MISTAKES[message]()


def test_the_periods_may_come_first_after_the_bar():
    swapped = model("y ~ x | t + id", time="t").fit()
    assert swapped.n_entities == 8
    assert_allclose(swapped.params, model().fit().params, atol=1e-6)


def test_the_builtin_sum_adds_penalties():
    assert repr(sum(pq.L2(on=block) for block in ("id", "t"))) == "L2(1, on='id') + L2(1, on='t')"


def test_a_constraint_finds_the_effects_under_the_entity_name():
    fit = model(constraints=lambda v: [cp.abs(v.blocks["id"]) <= 0.1]).fit()
    assert fit.effects.abs().max() == pytest.approx(0.1)
