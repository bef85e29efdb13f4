"""Which coefficients differ between optima, against the range that each takes among them."""

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest

import pqr_cvx as pq
from pqr_cvx.solvers import solve

from .programs import program_of


@pytest.mark.parametrize("solver", ["structured", "clarabel", "highs", "scs", "scipy"])
@pytest.mark.parametrize(("treated", "expected"), [([7, 2, 9, 1], True), ([7, 2, 9], False)])
def test_the_median_of_an_even_number_is_not_unique(solver, treated, expected):
    y = [0, 1, 3, *treated]
    data = pd.DataFrame({"y": y, "d": np.arange(len(y)) > 2, "id": range(len(y))})
    solution = solve(program_of("y ~ d", data, [0.5], effects=False), solver)
    assert solution.not_unique.tolist() == [False, expected]


def test_slopes_are_flagged_just_where_a_slight_tilt_moves_them():
    flagged, moved = [], []
    for seed in range(16):
        rng = np.random.default_rng(seed)
        data = pq.simulate.Design(n=10, T=4).draw(seed)[["id", "x", "y"]].round(seed % 3)
        data["d"], data["g"] = rng.random(40) < 0.3, data.id % 3
        penalty = [None, pq.L1(0.5), pq.L2(0.3), pq.GroupLasso(0.3, groups="g")][seed % 4]
        program = program_of("y ~ x + d", data, [0.25, 0.5], penalty)
        flagged += solve(program).not_unique[1:].tolist()
        ends = []
        for tilt in (1e-5, -1e-5):
            lean = pq.Custom(lambda b, tilt=tilt: tilt * cp.sum(b @ [1, 1.7]), on="slopes")
            tilted = program_of("y ~ x + d", data, [0.25, 0.5], lean + penalty if penalty else lean)
            ends.append(solve(tilted).values["params"][1:])
        moved += (np.abs(ends[0] - ends[1]).max(axis=1) > 5e-3).tolist()
    assert flagged == moved
    assert any(moved)


def test_a_wide_dense_design_flags_only_the_tied_coefficient():
    """Two rows alone determine d's coefficient, so any value between theirs is optimal."""
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(61, 9)), columns=list("abcefghiy"))
    data = data.assign(d=data.index < 2, id=data.index)
    data.loc[:1, "y"] = -20.0, 20.0
    program = program_of("y ~ a + b + c + e + f + g + h + i + d", data, [0.5], effects=False)
    assert solve(program).not_unique.tolist() == [False] * 9 + [True]


def test_a_level_that_moves_no_fitted_value_is_not_flagged(panel):
    solution = solve(program_of("y ~ x + z", panel, [0.3, 0.8]))
    assert not solution.not_unique.any()


def test_a_first_term_that_is_not_the_intercept_is_flagged_beside_effects():
    data = pd.DataFrame({"y": [0, 1, 3, 7, 2, 9, 1], "t": 0, "id": range(7)})
    data["d"] = 1.0 * (data.id > 2)
    fit = pq.QuantReg("y ~ 0 + d | t", pd.concat([data, data.head(3).assign(t=1)])).fit()
    assert "Not unique, as other values fit equally well: d." in str(fit.summary())
