"""The tests that a fit offers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import numpy as np

from pqr_cvx import validation
from pqr_cvx.arrays import Array
from pqr_cvx.data.panel import Panel
from pqr_cvx.errors import InferenceError
from pqr_cvx.fitting.method import Method
from pqr_cvx.inference import shared_effects
from pqr_cvx.inference.bootstrap import Plan, Statistic, bootstrap
from pqr_cvx.inference.clusters import Cluster
from pqr_cvx.inference.effective_clusters import Support
from pqr_cvx.inference.uncertainty import Uncertainty
from pqr_cvx.inference.wald import TestResult, wald, wald_where_possible
from pqr_cvx.model.blocks import PARAMS
from pqr_cvx.results import restrictions
from pqr_cvx.results.uncertain import UncertainEstimates


def _difference(one: Method, other: Method, panel: Panel) -> Array:
    return one(panel).reported - other(panel).reported


@dataclass(frozen=True, eq=False, repr=False)
class TestedEstimates(UncertainEstimates):
    """The part of a ``Result`` that tests hypotheses."""

    def _slopes(self, terms: str | Sequence[str] | None) -> list[int]:
        panel = self.panel
        if terms is None:
            return list(range(panel.source.intercept, len(panel.terms)))
        names = [terms] if isinstance(terms, str) else terms
        return [j for name in names for j in validation.positions(name, panel.terms)]

    def _tested_quantiles(self) -> list[int]:
        """The positions of the quantiles at which a joint test restricts the coefficients."""
        return list(range(len(self.loss.weights)))

    def wald_test(self, hypothesis: str) -> TestResult:
        """Test linear equations in the coefficients, separated by commas.

        ``"union = 0"`` is tested at all quantiles jointly, and ``"union[0.25] = union[0.75]"``
        names them. ``"C(year) = 0"`` is tested for all of that term's dummies jointly.
        """
        labels = self.loss.labels
        R, r = restrictions.parse(hypothesis, self.panel.terms, labels, self._tested_quantiles())
        return wald(hypothesis, self._inference, R, r)

    def _test_zero(
        self,
        name: str,
        uncertainty: Uncertainty,
        at: list[int],
        across: list[dict[int, float]],
        asked: bool,
    ) -> TestResult:
        """Test that each of these terms' contrasts is zero: all if asked for, else any it can.

        A contrast ``across`` the quantiles holds weights by their positions.
        """
        terms, K = np.array(self.panel.terms), len(self.loss.labels)
        rows = ({j * K + k: w for k, w in contrast.items()} for j in at for contrast in across)
        R = restrictions.matrix(rows, len(terms) * K)
        if asked:
            return wald(name, uncertainty, R)
        return wald_where_possible(name, uncertainty, R, terms[at].repeat(len(across)))

    def test_equal_slopes(self, terms: str | Sequence[str] | None = None) -> TestResult:
        """Test that these slopes are the same at every quantile: by default, all that can be."""
        if len(self.loss.labels) < 2:
            raise InferenceError("Comparing slopes across quantiles needs two or more quantiles.")
        name = self.loss.worded("Equal slopes across quantiles")
        steps = [{one: -1.0, other: 1.0} for one, other in pairwise(self._tested_quantiles())]
        return self._test_zero(name, self._inference, self._slopes(terms), steps, terms is not None)

    def test_shrinkage_bias(
        self,
        terms: str | Sequence[str] | None = None,
        *,
        reps: int = 499,
        seed: int = 0,
        n_jobs: int | None = None,
        cluster: Cluster = None,
        progress: bool = True,
    ) -> TestResult:
        """A Hausman-type test that the penalty leaves the slopes where fixed effects put them.

        Both fits are repeated on the same bootstrap draws. By default it takes every slope that
        fixed effects identify. A small p-value says that the effects correlate with x.
        """
        if self._model.penalized <= {PARAMS}:
            raise InferenceError("This fit does not shrink effects, so it has no such bias.")
        plan, panel = Plan(reps, seed, n_jobs, cluster=cluster, progress=progress), self.panel
        free = self.method.replace(penalty=None, solver="auto")
        benchmark = free(panel)
        difference, at = self.estimate.reported - benchmark.reported, self._slopes(terms)
        absorbed = [j for j in at if np.isnan(difference[j]).any()]
        if absorbed and terms is not None:
            names = validation.listing(panel.terms[j] for j in absorbed)
            raise InferenceError(f"Fixed effects absorb {names}, so they give no benchmark.")
        both = partial(
            _difference, self.method.replace(start=self.estimate), free.replace(start=benchmark)
        )
        statistic = Statistic(both, difference, weighted=True)
        drawn = bootstrap(self.method, panel, self.estimate, plan, statistic)
        # Fixed effects use only the variation within individuals, so theirs is the poorer support.
        drawn = replace(drawn, support=Support(free.program(panel), drawn.ways))
        at = [j for j in at if j not in absorbed]
        each = [{k: 1.0} for k in range(difference.shape[1])]
        return self._test_zero("No shrinkage bias", drawn, at, each, terms is not None)

    def test_shared_effects(self, terms: str | Sequence[str] | None = None) -> TestResult:
        """Test that individuals differ in level only, as effects shared by the quantiles assume.

        It looks for a spread that follows an individual's mean of these terms (by default all)
        and, given ``time=``, for one that persists for any reason. It needs no bootstrap.
        """
        if not self.method.shares_effects:
            raise InferenceError("This fit does not share individual effects between quantiles.")
        others = np.delete(self.panel.terms, self._slopes(terms))
        skipped = {*others, *self.sample.lagged_outcome}
        return shared_effects.moments(self.panel, self.estimate, skipped).test()
