"""The choice among candidate penalties, as a step of the estimator that a resample can repeat."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pqr_cvx import validation
from pqr_cvx.arrays import Array
from pqr_cvx.data.panel import Panel
from pqr_cvx.errors import DataError, InferenceError, PenaltyError
from pqr_cvx.fitting.estimate import Estimate
from pqr_cvx.fitting.method import Method
from pqr_cvx.model.penalties import Penalty, Sum
from pqr_cvx.model.penalties.base import equal_up_to_lam, with_lam
from pqr_cvx.tolerances import TIE
from pqr_cvx.tuning import lamarche
from pqr_cvx.tuning.criteria import BIC, Competitor, CrossValidation, Curves, Rule
from pqr_cvx.tuning.grid import POINTS, default_grid
from pqr_cvx.tuning.rolling_origin import RollingOrigin


class Place(NamedTuple):
    """Where a candidate lies among the others: its family, and its tuning parameters."""

    family: str
    numbers: tuple[float, ...]


@dataclass(frozen=True, eq=False)
class Candidates:
    """The penalties to choose among, by key. None stands for no penalty."""

    keys: list[Hashable]
    penalties: list[Penalty | None]
    places: list[Place]
    whole: Penalty | None  # the sum of every distinct term in any candidate
    multiples: bool = False  # whether the keys are increasing multiples of ``whole``
    complete: bool = False  # whether they reach λ_max, so that the last is no edge

    @classmethod
    def along(cls, penalty: Penalty, lams: Array, complete: bool) -> "Candidates":
        """Multiples of one penalty."""
        keys = np.unique(lams).tolist()
        places = [Place("", (lam,)) for lam in keys]
        penalties: list[Penalty | None] = [penalty * lam for lam in keys]
        return cls(keys, penalties, places, penalty, multiples=True, complete=complete)

    @classmethod
    def listed(cls, stated: Any) -> "Candidates":
        """From a dict, or from a list, whose keys are then positions."""
        keyed = isinstance(stated, Mapping | pd.Series)
        by_key = dict(stated) if keyed else {}
        if not keyed and isinstance(stated, Iterable) and not isinstance(stated, str):
            by_key = dict(enumerate(stated))
        penalties = list(by_key.values())
        wrong = [penalty for penalty in penalties if not isinstance(penalty, Penalty | None)]
        if wrong or not penalties:
            raise PenaltyError(
                "Expected a penalty such as pq.L1(), or a dict or list of penalties to choose "
                f"among, not {wrong[0] if wrong else stated!r}."
            )
        places = [_place(key if keyed else None, penalty) for key, penalty in by_key.items()]
        return cls(list(by_key), penalties, places, _union(penalties))

    @classmethod
    def of_models(cls, keys: list[Hashable], penalties: list[Penalty | None]) -> "Candidates":
        """Whole models, with the penalty of each. Only the numbers in their keys order them."""
        places = [_place(key, None) for key in keys]
        places = [p if p.numbers else Place(str(k), ()) for k, p in zip(keys, places, strict=True)]
        return cls(keys, penalties, places, whole=None)

    @property
    def order(self) -> Array:
        """The order to fit them in. Along λ the largest leads, as it makes the best warm start."""
        return np.arange(len(self.keys))[:: -1 if self.multiples else 1]

    def labelled(self, curves: Curves) -> pd.DataFrame:
        """A rule's curves, by key."""
        if self.multiples:
            return pd.DataFrame(curves, pd.Index(self.keys, name="lam"))
        if all(penalty is None for penalty in self.penalties):
            return pd.DataFrame(curves, pd.Index(self.keys))
        shown = [repr(penalty) for penalty in self.penalties]
        return pd.DataFrame({**curves, "penalty": shown}, pd.Index(self.keys))

    def least(self, criterion: Array) -> int:
        """The position of the least criterion. Of several that tie, the first."""
        best = np.nanmin(criterion)
        return int(np.argmax(criterion <= best + TIE * abs(best)))

    def edge(self, chosen: int) -> str | None:
        """A phrase that says which end of its family's range a candidate is at. Zero is no edge."""
        if self.complete and chosen == len(self.keys) - 1:
            return None
        family, numbers = self.places[chosen]
        in_family = [place.numbers for place in self.places if place.family == family]
        comparable = [others for others in in_family if len(others) == len(numbers)]
        for own, tried in zip(numbers, np.transpose(comparable), strict=True):
            if own and np.ptp(tried) and own in (tried.min(), tried.max()):
                return f"{own:.4g} is the {'largest' if own == tried.max() else 'smallest'} value"
        return None


def _place(key: Hashable, penalty: Penalty | None) -> Place:
    """From the numbers in the key if there are any, and otherwise from the penalty's own λs."""
    entries = key if isinstance(key, tuple) else (key,)
    numbers = [x for x in entries if isinstance(x, Real) and not isinstance(x, bool)]
    if numbers:
        words = [str(x) for x in entries if not any(x is number for number in numbers)]
        return Place(", ".join(words), tuple(map(float, numbers)))
    if penalty is None:
        return Place("No penalty", ())
    names = [repr(with_lam(part, 1)).replace("(1", "(λ", 1) for part in penalty.parts]
    return Place(" + ".join(names), tuple(float(part.lam) for part in penalty.parts))


def _union(penalties: list[Penalty | None]) -> Penalty | None:
    """The sum of the terms that differ in more than λ, each with a positive λ."""
    terms: list[Penalty] = []
    for penalty in filter(None, penalties):
        for part in penalty.parts:
            if not any(equal_up_to_lam(part, term) for term in terms):
                terms.append(with_lam(part, part.lam or 1.0))
    return Sum(terms=tuple(terms)) if terms else None


class Selection(Method):
    """Score the candidates by a rule, then fit the best."""

    def __init__(self, inner: Method, candidates: Candidates, rule: Rule) -> None:
        self.inner, self.candidates, self.rule = inner, candidates, rule
        note = "with the choice of λ repeated in each"
        self.spec = replace(inner.spec, penalty=candidates.whole, draws_note=note)

    @property
    def methods(self) -> list[Method]:
        """The method under each candidate penalty."""
        return [self.inner.replace(penalty=penalty) for penalty in self.candidates.penalties]

    def scores(self, panel: Panel, n_jobs: int | None = 1, progress: bool = False) -> Curves:
        """The rule's curves, in the order of the candidates' keys."""
        order, methods = self.candidates.order, self.methods
        curves = self.rule([methods[k] for k in order], panel, n_jobs, progress)
        return {name: values[order.argsort()] for name, values in curves.items()}

    def estimate(self, panel: Panel) -> Estimate:
        """The fit under the candidate that these data choose."""
        best = self.candidates.least(self.scores(panel)["criterion"])
        penalty = self.candidates.penalties[best]
        return self.inner.replace(penalty=penalty, start=self.spec.start)(panel)

    def __call__(self, panel: Panel) -> Estimate:
        """``estimate``, which the inner method has already checked."""
        return self.estimate(panel)


class ModelSelection(Selection):
    """Cross-validate whole models, then fit the best. A resample needs them to share a formula."""

    rule: CrossValidation

    def __init__(
        self, models: list[Competitor], chosen: int, candidates: Candidates, rule: CrossValidation
    ) -> None:
        self.models, self.candidates, self.rule = models, candidates, rule
        self.inner = models[chosen].method
        self.spec = replace(self.inner.spec, draws_note="with the choice repeated in each")

    def estimate(self, panel: Panel) -> Estimate:
        """The fit of the model that these data choose."""
        if any(_formula(model.panel) != _formula(panel) for model in self.models):
            raise InferenceError(
                "The models differ in their formulas, so a draw cannot repeat the choice. Hold it "
                "fixed with choice.fit.bootstrap()."
            )
        curves = self.rule.compare([model._replace(panel=panel) for model in self.models], 1, False)
        return self.models[self.candidates.least(curves["criterion"])].method(panel)


def _formula(panel: Panel) -> tuple[str, ...]:
    return (*panel.terms, "|", *(factor.name for factor in panel.source.factors))


def rule_for(
    by: str,
    method: Method,
    panel: Panel,
    *,
    folds: int | None,
    split: str | None,
    reps: int | None,
    seed: int,
) -> Rule:
    """The rule that ``select``'s arguments name. The method's penalty is ``Candidates.whole``."""
    validation.choice("by", by, ["cv", "bic", "lamarche"])
    if (folds is not None or split is not None) and by != "cv":
        raise DataError('folds= belongs to by="cv", and so does split=.')
    if reps is not None and by != "lamarche":
        raise DataError('reps= belongs to by="lamarche".')
    program, seed = method.program(panel), validation.count("seed", seed, 0)
    if split == "forward":
        return RollingOrigin.of([method], folds)
    if by == "cv":
        return CrossValidation.of(panel, 5 if folds is None else folds, split or "random", seed)
    if by == "bic":
        return BIC.of(program, seed)
    if reps is None and lamarche.has_formula(program):
        return lamarche.FormulaVariance()
    return lamarche.BootstrapVariance(100 if reps is None else reps, seed, method)


def grid_for(rule: Rule, method: Method, panel: Panel) -> Array:
    """The default multiples of the penalty. For Lamarche's formula they surround its optimum."""
    if isinstance(rule, RollingOrigin):
        return rule.grid(method)
    if not isinstance(rule, lamarche.FormulaVariance):
        return default_grid(method, panel)
    program = method.program(panel)
    best = lamarche.Variance.of(program).best / program.active[0].lam
    return np.r_[0, np.geomspace(1 / 8, 8, POINTS) * best]
