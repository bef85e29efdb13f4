"""The estimators' base classes, which validate the arguments, build the sample, and run a fit.

A model is a dataclass. Each annotated field of a subclass is a keyword of its constructor.
"""

import copy
import dataclasses
import inspect
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import KW_ONLY, InitVar, dataclass
from functools import partial
from typing import Any, ClassVar, Self, dataclass_transform

import numpy as np

from pqr_cvx import validation
from pqr_cvx.data.formula import parse
from pqr_cvx.data.panel import Panel
from pqr_cvx.data.sample import Sample, build
from pqr_cvx.errors import DataError, PenaltyError
from pqr_cvx.fitting.estimate import Estimate, origins
from pqr_cvx.fitting.method import Method, Specification
from pqr_cvx.fitting.reweighted import minimise_in_steps
from pqr_cvx.fitting.robust_scale import with_default_bandwidth
from pqr_cvx.identification.rank_condition import identify, without_redundant_means
from pqr_cvx.model import blocks
from pqr_cvx.model.blocks import EFFECTS
from pqr_cvx.model.losses import Check, Loss
from pqr_cvx.model.penalties import Penalty
from pqr_cvx.model.program import Program
from pqr_cvx.results.result import Result
from pqr_cvx.solvers import solver_name

Effects = str | Mapping[str, str]

# No setting may take these names.
RESERVED = {"formula", "data", "entity", "time", "sample", "panel", "spec"}
RESERVED |= {"estimate", "fit", "solve", "program", "replace", "influence", "facts", "notes"}


@dataclass_transform(kw_only_default=True, eq_default=False)
@dataclass(eq=False, repr=False)
class Model(Method):
    """A formula on a frame. ``PanelQR`` describes the arguments."""

    formula: str
    data: InitVar[Any]
    entity: Hashable | None = None
    time: Hashable | None = None
    _: KW_ONLY
    weights: Hashable | None = None
    drop_absorbed: bool = False
    context: Mapping[str, Any] | None = None

    # The defaults for a model that does not declare these as keywords.
    quantiles = 0.5  # type: Any
    quantile_weights = None  # type: Any
    loss = None  # type: Any
    effects = "shared"  # type: Any
    correlated = False  # type: Any
    constraints = None  # type: Any

    name: ClassVar[str] = ""  # the title of a summary, which defaults to the class's name
    result_type: ClassVar[type[Result]] = Result
    takes_penalty: ClassVar[bool] = False
    takes_instruments: ClassVar[bool] = False
    takes_solver: ClassVar[bool] = True
    absorbed_remedy: ClassVar[str] = ""  # ends the error for a term that the effects absorb
    _has_own_init: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        """Make annotated fields keywords. A plain attribute sets an inherited one's default."""
        cls._has_own_init = cls._has_own_init or "__init__" in vars(cls)
        if cls._has_own_init:  # a generated constructor would overwrite the subclass's own
            return
        if taken := RESERVED.intersection(inspect.get_annotations(cls)):
            raise DataError(f"Every model has its own {taken.pop()!r}. Rename that setting.")
        new_defaults = {f.name: f.type for f in dataclasses.fields(cls) if f.name in vars(cls)}
        cls.__annotations__ = new_defaults | inspect.get_annotations(cls)
        for name, default in list(vars(cls).items()):
            if name in cls.__annotations__ and not isinstance(default, Hashable):  # such as a list
                setattr(cls, name, dataclasses.field(default_factory=partial(copy.copy, default)))
        if cls.__annotations__:
            dataclass(cls, eq=False, repr=False, kw_only=True)  # type: ignore[call-overload]

    def __post_init__(self, data: Any) -> None:
        self._arguments = {f.name: getattr(self, f.name) for f in dataclasses.fields(self)}
        self.drop_absorbed = validation.switch("drop_absorbed", self.drop_absorbed)
        if isinstance(data, Sample):  # the Monte Carlo runner reads a frame once for all its models
            sample = data
        else:
            sample = build(
                self.formula,
                data,
                entity=self.entity,
                time=self.time,
                weights=self.weights,
                context=self.context,
                effects=self._individual_effects != "none",
                correlated=self.correlated,
            )
        if sample.panel.source.endogenous and not self.takes_instruments:
            raise DataError(f"{type(self).__name__} takes no instruments. Use InstrumentalQR.")
        self.sample = without_redundant_means(sample, self.drop_absorbed)
        self.spec = self._specification(self.sample.panel)
        self.loss = self.spec.loss
        if not self.takes_penalty:  # no penalty can identify a term later, so check them now
            identified = self._identify()
            self.sample, self.spec = identified.sample, identified.spec

    @property
    def _individual_effects(self) -> str:
        """One of "shared", "by_quantile" and "none". A dict by block starts from the default."""
        return self.effects if isinstance(self.effects, str) else type(self).effects

    def _specification(self, panel: Panel) -> Specification:
        """Validate the constructor's arguments, and collect them in a ``Specification``."""
        if self.constraints is not None and not callable(self.constraints):
            raise PenaltyError('constraints is a function, such as lambda v: [v.coef("x") >= 0].')
        # By default the blocks after the bar vary by quantile, as the coefficients of dummies do.
        after_the_bar = {factor.name: False for factor in panel.factors}
        sharing = _with_effects(after_the_bar, self._individual_effects, panel)
        sharing = _with_effects(sharing, self.effects or {}, panel)
        loss = _loss_at(self.loss or Check(), self.quantiles, self.quantile_weights, len(panel.y))
        return Specification(
            name=self.name or type(self).__name__,
            loss=with_default_bandwidth(loss, blocks.make_blocks(panel, sharing)),
            sharing=sharing,
            constraints=self.constraints,
            location_shift=sharing.get(EFFECTS, False) and len(loss.weights) > 1,
        )

    def _identify(self, penalty: Penalty | None = None, solver: str = "auto") -> Self:
        """A copy with this penalty and solver. Unidentified terms are refused, or dropped."""
        if not isinstance(penalty, Penalty | None):
            raise PenaltyError(
                f"Expected a penalty such as pq.L1(0.5) or pq.Custom(function), not {penalty!r}."
            )
        # Identification is tested with any λ of zero set to one, so that a path can include λ = 0.
        # There, a term that only the penalty identifies is reported as NaN.
        program = self.replace(penalty=penalty and penalty.at_one()).program(self.sample.panel)
        sample, centred = identify(
            self.sample, program, drop=self.drop_absorbed, remedy=self.absorbed_remedy
        )
        model = self.replace(
            loss=program.loss,
            parameters=program.parameters,
            penalty=penalty,
            solver=solver_name(solver),
            centred=centred,
        )
        model.sample = sample
        return model

    def replace(self, **changes: Any) -> Self:
        """A copy with these fields of the specification changed."""
        other = super().replace(**changes)
        other.loss = other.spec.loss
        return other

    def with_data(self, data: Any) -> Self:
        """The same model on another frame. Every data-dependent default is recomputed."""
        other = copy.copy(self)
        vars(other).update(self._arguments)
        other.__post_init__(data)
        return other

    @property
    def panel(self) -> Panel:
        """The cleaned data, as ``estimate`` and penalties see them."""
        return self.sample.panel

    def fit(self, penalty: None = None, *, solver: str = "auto") -> Result:
        """Run ``estimate`` on the data. ``solver`` serves the convex fits inside it."""
        if penalty is not None:
            raise PenaltyError(
                f"{type(self).__name__} takes no penalty. PanelQR, QuantReg and least squares do, "
                "and so does self.solve inside an estimator of your own."
            )
        if solver != "auto" and not self.takes_solver:
            raise DataError(f"{type(self).__name__} solves no convex program, so takes no solver.")
        model = self.replace(solver=solver_name(solver))
        return self.result_type(model, self.sample, model(self.panel))

    def solve(
        self,
        panel: Panel,
        penalty: Penalty | None = None,
        *,
        loss: Loss | None = None,
        quantiles: Any = None,
        effects: Effects | None = None,
        terms: Sequence[str] | None = None,
        start: Estimate | None = None,
    ) -> Estimate:
        """A certified convex fit on any panel, as a step of ``estimate``. It has no constraints.

        Parameters
        ----------
        panel : Panel
            The data, such as ``panel.keep(rows)`` or ``panel.with_outcome(y)``.
        penalty : Penalty, optional
        loss, quantiles, effects : optional
            They default to this model's. ``effects="none"`` leaves out the individuals' effects,
            and keeps the blocks after the bar.
        terms : list of str, optional
            Those to fit beside the intercept. The rest get coefficients of zero.
        start : Estimate, optional
            A warm start, from a fit to the same rows.
        """
        if terms is not None:
            kept = {j for term in terms for j in validation.positions(term, panel.terms)}
            columns = sorted(kept.union(range(panel.source.intercept)))
            smaller = panel.with_design(panel.X[:, columns], [panel.terms[j] for j in columns])
            fit = self.solve(
                smaller, penalty, loss=loss, quantiles=quantiles, effects=effects, start=start
            )
            placed = np.eye(len(panel.terms))[:, columns]
            return dataclasses.replace(
                fit, params=placed @ fit.params, unidentified=placed @ fit.unreported > 0
            )
        spec = self.spec
        loss = loss or spec.loss
        if quantiles is not None:
            loss = loss.at(quantiles)
        elif not loss.has_quantiles:
            loss = loss.like(spec.loss)
        added = {f.name: False for f in panel.factors if f.name not in spec.sharing}
        sharing = _with_effects({**spec.sharing, **added}, effects or {}, panel)
        declared = blocks.make_blocks(panel, sharing)
        program = Program(with_default_bandwidth(loss, declared), declared, penalty)
        own = self.sample.panel.terms  # a reference fit appends further terms
        same_model = sharing == spec.sharing and panel.terms[: len(own)] == own
        centred = spec.centred if same_model and len(loss.weights) > 1 else ()
        if program.penalized - {blocks.PARAMS}:  # penalized effects identify those further terms
            centred = tuple(j for j in centred if j < len(own))
        estimate = minimise_in_steps(program, spec.solver, start, centred)
        return dataclasses.replace(estimate, origins=origins(panel))

    def __repr__(self) -> str:
        size = f"{len(self.sample.panel.y):,} rows, {len(self.sample.panel.terms)} terms"
        return f"<{type(self).__name__} of {self.sample.outcome}: {size}>"


class Estimator(Model):
    """The base of an estimator of your own. Subclass it and write ``estimate(panel)``.

    The formula, blocks, lags, bootstrap, jackknife, tests and tables then come with it. The
    arguments are as in ``PanelQR``. The class attribute ``effects`` says which individual effects
    the model has: "shared", "by_quantile" or "none". Terms that they absorb are refused. Each
    annotated attribute, such as ``groups: int = 3``, becomes a keyword of the constructor, unless
    you write ``__init__`` yourself.

    Examples
    --------
    >>> class Demeaned(pq.Estimator):
    ...     def estimate(self, panel):
    ...         within = panel.with_outcome(panel.within(panel.y))
    ...         return pq.Estimate(self.solve(within, effects="none").params)
    >>> Demeaned("lwage ~ union", wages, "nr").fit().bootstrap(19).std_errors.shape
    (2, 1)
    """

    quantiles: Any = 0.5
    quantile_weights: Any = None
    loss: Any = None
    effects: Effects = "shared"
    correlated: bool | Sequence[str] = False


class SeparateQuantiles(Model):
    """A model with effects at each quantile, or a pooled one if no column is named for them."""

    quantiles: Any = 0.5
    effects: str | None = None

    def __post_init__(self, data: Any) -> None:
        if self.effects is None:
            has_bar = isinstance(self.formula, str) and parse(self.formula).bars
            self.effects = "by_quantile" if self.entity is not None or has_bar else "none"
        validation.choice("effects", self.effects, ["by_quantile", "none"])
        super().__post_init__(data)

    @property
    def has_effects(self) -> bool:
        """Whether each individual has an effect."""
        return EFFECTS in self.spec.sharing


def _loss_at(loss: Loss, quantiles: Any, weights: Any, rows: int) -> Loss:
    """The user's loss at the model's quantiles. It must be coercive."""
    if not isinstance(loss, Loss):
        raise DataError(
            f"loss must be one such as pq.Expectile() or pq.CustomLoss(function), not {loss!r}."
        )
    bound = loss.at(quantiles, weights)
    pieces = bound.for_rows(rows).pieces
    if pieces is not None and not pieces.rises_both_ways:
        raise PenaltyError(
            f"The loss {loss!r} must rise for large residuals of either sign. Otherwise the fit "
            "can move away from the data at no cost."
        )
    return bound


def _with_effects(sharing: Mapping[str, bool], effects: Effects, panel: Panel) -> dict[str, bool]:
    """Whether the quantiles share each block, once an ``effects=`` argument is applied."""
    if isinstance(effects, str):
        validation.choice("effects", effects, ["shared", "by_quantile", "none"])
        others = {name: shared for name, shared in sharing.items() if name != EFFECTS}
        return others if effects == "none" else {EFFECTS: effects == "shared"} | others
    if not isinstance(effects, Mapping):
        raise DataError(f'effects is "shared", "by_quantile" or a dict by block, not {effects!r}.')
    changed = dict(sharing)
    for name, how in effects.items():
        validation.choice(f"effects[{name!r}]", how, ["shared", "by_quantile"])
        block = blocks.named(name, list(sharing), panel)
        if block is None:
            choices = validation.listing(map(repr, sharing)) if sharing else "none"
            raise DataError(f"effects= names {name!r}, and the model's blocks are {choices}.")
        changed[block] = how == "shared"
    return changed
