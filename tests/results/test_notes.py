"""What a summary says of a fit is true, and appears only where it matters."""

from dataclasses import replace

import numpy as np
import pytest

import pqr_cvx as pq

QUARTILES = [0.25, 0.5, 0.75]


def facts(fit):
    return dict(fit.summary().facts)


def notes(fit):
    return " ".join(fit.summary().notes)


def test_an_extreme_quantile_is_judged_by_the_individuals_that_hold_the_rows():
    data = pq.simulate.Design(n=30, T=40).draw(0)

    def note(long_individuals):
        rows = data[(data.id < long_individuals) | (data.t < 4)]
        return notes(pq.PanelQR("y ~ x", rows, "id", quantiles=0.1).fit())

    assert "too extreme" not in note(long_individuals=10)
    assert "τ = 0.1 is too extreme for T = 4" in note(long_individuals=1)
    assert "alike" not in note(long_individuals=1)


@pytest.mark.parametrize(
    ("options", "penalty", "matter"),
    [
        ({}, None, True),
        ({"effects": "by_quantile"}, None, False),
        ({"effects": "by_quantile"}, pq.L1(0.2), True),
    ],
)
def test_quantile_weights_are_shown_if_they_move_the_estimates(panel, options, penalty, matter):
    equal, unequal = (
        pq.PanelQR("y ~ x", panel, "id", quantiles=[0.31, 0.67], quantile_weights=w, **options)
        for w in ([1, 1], [1, 9])
    )
    fit = unequal.fit(penalty)
    assert np.allclose(fit.params.loc["x"], equal.fit(penalty).params.loc["x"]) != matter
    assert ("Quantile weights" in facts(fit)) == matter


def test_a_pooled_fit_shows_no_quantile_weights(engel):
    fit = pq.QuantReg("foodexp ~ income", engel, quantiles=QUARTILES).fit()
    assert "Quantile weights" not in facts(fit)


def test_each_lambda_is_printed_once(panel):
    fit = pq.PanelQR("y ~ x", panel, "id").fit(pq.L1(0.123) + pq.L2(0.456, on="slopes"))
    assert facts(fit)["Penalty"] == "L1(0.123) + L2(0.456, on='slopes')"


def test_a_summary_and_a_table_give_the_same_notes_on_identification(panel):
    fits = {
        "A": pq.PanelQR("y ~ x + z", panel, "id", drop_absorbed=True).fit(),
        "B": pq.PanelQR("y ~ x + z", panel, "id").fit(pq.L1(1)),
    }
    expected = {
        "A": "dropped as absorbed or collinear: z.",
        "B": "identified only by the penalty: z.",
    }
    for name, note in expected.items():
        assert note.capitalize() in fits[name].summary().notes
        assert f"{name}: {note}" in pq.table(fits).notes
    assert pq.table(fits, "x").notes == []


def test_the_summary_states_the_accuracy_of_an_answer_that_is_not_certified(panel):
    fit = pq.PanelQR("y ~ x", panel, "id").fit(pq.L1(0.5), solver="scs")
    assert facts(fit)["Solver"].startswith("scs, objective")
    assert ("Accuracy" in facts(fit)) != fit.solver_stats.certified

    stats = replace(fit.solver_stats, certified=False, accuracy=3e-5)
    solution = replace(fit.estimate.solution, stats=stats)
    rough = replace(fit, estimate=replace(fit.estimate, solution=solution))
    assert facts(rough)["Accuracy"] == "not certified; checked to a relative 3e-05"
