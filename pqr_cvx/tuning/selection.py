"""Choosing a penalty as one step of an estimator, so that a resample can repeat the choice."""

import numpy as np

from pqr_cvx import validation
from pqr_cvx.arrays import Array
from pqr_cvx.data.panel import Panel
from pqr_cvx.errors import DataError
from pqr_cvx.fitting.estimate import Estimate
from pqr_cvx.fitting.method import Method
from pqr_cvx.model.blocks import PARAMS
from pqr_cvx.tuning import lamarche
from pqr_cvx.tuning.candidates import Candidates
from pqr_cvx.tuning.criteria import BIC, Curves, Rule, room
from pqr_cvx.tuning.folds import SPLITS, CrossValidation
from pqr_cvx.tuning.grid import default_grid

RULES = ("cv", "bic", "lamarche")


class Selection(Method):
    """Score the candidates by a rule, then fit the best."""

    in_draws = "with the choice of λ repeated in each"

    def __init__(self, method: Method, candidates: Candidates, rule: Rule) -> None:
        self.method, self.candidates, self.rule = method, candidates, rule
        self.name, self.loss, self.sharing = method.name, method.loss, method.sharing
        self.penalty, self.constraints = candidates.whole, method.constraints
        self.centred, self.solver = method.centred, method.solver

    def scores(self, panel: Panel, n_jobs: int | None = 1, progress: bool = False) -> Curves:
        """The rule's curves, in the order of the candidates' keys."""
        order, penalties = self.candidates.order, self.candidates.penalties
        methods = [self.method.replace(penalty=penalties[k]) for k in order]
        curves = self.rule(methods, panel, n_jobs, progress)
        return {name: values[order.argsort()] for name, values in curves.items()}

    def estimate(self, panel: Panel) -> Estimate:
        """The fit under the candidate that these data choose."""
        best = self.candidates.least(self.scores(panel)["criterion"])
        return self.method.replace(penalty=self.candidates.penalties[best], start=self.start)(panel)

    def __call__(self, panel: Panel) -> Estimate:
        """``estimate``, which the inner method has already checked."""
        return self.estimate(panel)


def grid_for(rule: Rule, method: Method, panel: Panel) -> Array:
    """The default multiples of the method's penalty. A formula's lie around its own optimum."""
    if not isinstance(rule, lamarche.FormulaVariance):
        return default_grid(method, panel)
    best = lamarche.variance_of(panel, method.loss).best / method.program(panel).active[0].lam
    return np.r_[0, np.geomspace(1 / 8, 8, 25) * best]


def rule_for(
    by: str,
    whole: Method,
    panel: Panel,
    *,
    folds: int | None,
    split: str | None,
    reps: int | None,
    seed: int,
) -> Rule:
    """The named rule, for candidates whose terms are among those of ``whole``."""
    validation.choice("by", by, RULES)
    if (folds is not None or split is not None) and by != "cv":
        raise DataError('folds= belongs to by="cv", and so does split=.')
    if reps is not None and by != "lamarche":
        raise DataError('reps= belongs to by="lamarche".')
    program, seed = whole.program(panel), validation.count("seed", seed, 0)
    if by == "cv":
        validation.choice("split", split or "random", SPLITS)
        count = validation.count("folds", 5 if folds is None else folds, 2)
        return CrossValidation.of(panel, count, split or "random", seed)
    if by == "bic":
        if not whole.loss.estimates_quantiles:
            raise DataError(f'The BIC here is for quantiles. For {whole.loss!r}, use by="cv".')
        return BIC(seed, PARAMS in program.penalized and 2 * len(panel.terms) > room(program))
    if reps is None and program.active and lamarche.has_formula(program):
        return lamarche.FormulaVariance()
    return lamarche.BootstrapVariance(100 if reps is None else reps, seed, whole)
