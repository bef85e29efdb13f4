"""A ``Program`` straight from a formula, for the tests that call ``solve`` themselves."""

import pqr_cvx as pq
from pqr_cvx.data.sample import build
from pqr_cvx.model import blocks
from pqr_cvx.model.program import Program


def program_of(formula, data, taus, penalty=None, constraints=None, *, effects=True, shared=True):
    """The program as stated, without what an estimator does about identification."""

    weights = "w" if "w" in data else None
    panel = build(formula, data, entity="id", weights=weights, effects=effects).panel
    sharing = {factor.name: False for factor in panel.factors}
    if effects:
        sharing["effects"] = shared
    return Program(pq.Check().at(taus), blocks.make_blocks(panel, sharing), penalty, constraints)
