"""What every estimator shares, a user's own included: the data entrance and the way to a result."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from pqr_cvx import validation
from pqr_cvx.data.panel import Panel
from pqr_cvx.data.sample import Sample, build
from pqr_cvx.errors import DataError, PenaltyError
from pqr_cvx.fitting.estimate import Estimate, origins
from pqr_cvx.fitting.method import Method
from pqr_cvx.fitting.reweighting import minimise_in_steps
from pqr_cvx.fitting.scales import with_default_bandwidth
from pqr_cvx.identification import terms
from pqr_cvx.model import blocks
from pqr_cvx.model.blocks import EFFECTS
from pqr_cvx.model.losses import Check, Loss
from pqr_cvx.model.penalties import Penalty
from pqr_cvx.model.program import Program
from pqr_cvx.results.result import Result
from pqr_cvx.solvers import SOLVERS

Effects = str | Mapping[str, str]


class Estimator(Method):
    """The base of every estimator. Subclass it and write ``estimate(panel)``.

    The formula, blocks, lags, bootstrap, jackknife, tests and tables then come with it. The
    arguments are as in ``PanelQR``. The class attribute ``effects`` says which individual effects
    the model has: "shared", "by_quantile" or "none". Terms that they absorb are refused.

    >>> class Demeaned(pq.Estimator):
    ...     def estimate(self, panel):
    ...         within = panel.with_outcome(panel.within(panel.y))
    ...         return pq.Estimate(self.solve(within, effects="none").params)
    >>> Demeaned("lwage ~ union", wages, "nr").fit().bootstrap(19).std_errors.shape
    (2, 1)
    """

    effects: str = "shared"
    result: type[Result] = Result
    instrumented = False  # whether the formula may hold [d ~ z]
    closed_form = False  # whether it calls no solver
    _remedy = ""  # a further way out for a term that the effects absorb

    def __init__(
        self,
        formula: str,
        data: Any,
        entity: Hashable | None = None,
        time: Hashable | None = None,
        *,
        quantiles: Any = 0.5,
        quantile_weights: Any = None,
        loss: Loss | None = None,
        weights: Hashable | None = None,
        effects: Effects | None = None,
        correlated: bool | Sequence[str] = False,
        drop_absorbed: bool = False,
        context: Mapping[str, Any] | None = None,
    ) -> None:
        drop_absorbed = validation.switch("drop_absorbed", drop_absorbed)
        self.name = getattr(self, "name", type(self).__name__)
        self.loss = _bound(Check() if loss is None else loss, quantiles, quantile_weights)
        pooled = (effects if isinstance(effects, str) else self.effects) == "none"
        sample = build(
            formula,
            data,
            entity=entity,
            time=time,
            weights=weights,
            context=context,
            effects=not pooled,
            correlated=correlated,
        )
        if sample.panel.source.endogenous and not self.instrumented:
            raise DataError(f"{type(self).__name__} takes no instruments. Use InstrumentalQR.")
        self.sample = terms.without_idle_terms(sample, drop_absorbed)
        self.sharing = _sharing(sample.panel, self.effects, effects or {})
        self.loss = with_default_bandwidth(self.loss, self.program(self.sample.panel).blocks)
        self._drop = drop_absorbed
        self._checked: dict[frozenset[str], tuple[Sample, tuple[int, ...]]] = {}
        if not self.one_step:  # no penalty can come to rescue a term, so refuse it now
            self._ready()

    @property
    def panel(self) -> Panel:
        """The cleaned data, as ``estimate`` and penalties see it."""
        return (self._ready().sample if self._drop else self.sample).panel

    def __repr__(self) -> str:
        size = f"{len(self.sample.panel.y):,} rows, {len(self.sample.panel.terms)} terms"
        return f"<{type(self).__name__} of {self.sample.outcome}: {size}>"

    def solve(
        self,
        panel: Panel,
        penalty: Penalty | None = None,
        *,
        loss: Loss | None = None,
        effects: Effects | None = None,
        start: Estimate | None = None,
    ) -> Estimate:
        """One of the library's convex fits on any panel, as a step of ``estimate``.

        It has this model's loss, quantiles and effects unless others are given.
        ``effects="none"`` leaves out the individuals' effects, and keeps the blocks after the bar.
        ``start``, an estimate on the same rows, can only make it quicker.
        """
        if loss is None:
            loss = self.loss
        elif not loss.has_quantiles:
            loss = loss.like(self.loss)
        sharing = self.sharing if effects is None else _changed(panel, self.sharing, effects)
        declared = blocks.declared(panel, sharing)
        program = Program(with_default_bandwidth(loss, declared), declared, penalty)
        as_stated = sharing == self.sharing and len(loss.weights) > 1
        same_terms = panel.terms == self.sample.panel.terms
        centred = self.centred if as_stated and same_terms else ()
        estimate = minimise_in_steps(program, self.solver, start, centred)
        return replace(estimate, origins=origins(panel))

    def fit(self, penalty: None = None, *, solver: str = "auto") -> Result:
        """Run ``estimate`` on the data. ``solver`` serves the convex fits inside it."""
        if penalty is not None:
            raise PenaltyError(
                f"{type(self).__name__} takes no penalty. PanelQR, QuantReg and least squares do, "
                "and so does self.solve inside an estimator of your own."
            )
        if self.closed_form and solver != "auto":
            raise DataError(f"{type(self).__name__} has a closed form, so it takes no solver.")
        return self._ready(solver=solver)._fitted()

    def _fitted(self) -> Result:
        return self.result(self, self.sample, self(self.sample.panel))

    def _ready(self, penalty: Penalty | None = None, solver: str = "auto") -> Self:
        """A copy with these settings, whose sample has only the terms that they identify."""
        validation.choice("solver", solver, SOLVERS)
        program = self.program(self.sample.panel)
        if penalty is not None:
            if not isinstance(penalty, Penalty):
                raise PenaltyError(
                    "Expected a penalty such as pq.L1(0.5) or pq.Custom(function), "
                    f"not {penalty!r}."
                )
            # A λ of zero is one end of a path. What only the penalty identifies is NaN there.
            program = replace(program, penalty=penalty.at_one())
        held = frozenset(program.penalized)
        if held not in self._checked or blocks.PARAMS in held:
            self._checked[held] = terms.identified(self.sample, program, self._drop, self._remedy)
        sample, centred = self._checked[held]
        if held:
            kept = program if sample is self.sample else program.on(sample.panel)
            terms.refuse_unheld(kept, centred)
        return self.replace(
            sample=sample, centred=centred, penalty=penalty, solver=solver, _checked={}
        )


def _bound(loss: Loss, quantiles: Any, weights: Any) -> Loss:
    if not isinstance(loss, Loss):
        raise DataError(
            f"loss must be one such as pq.Expectile() or pq.CustomLoss(function), not {loss!r}."
        )
    bound = loss.at(quantiles, weights)
    if bound.pieces is not None and not bound.pieces.rises_both_ways:
        raise PenaltyError(
            f"The loss {loss!r} must rise for large residuals of either sign. Otherwise the fit "
            "can move away from the data at no cost."
        )
    return bound


def _sharing(panel: Panel, default: str, stated: Effects) -> dict[str, bool]:
    """Whether the quantiles share each block. Those after the bar vary, as dummies would."""
    further = dict.fromkeys((factor.name for factor in panel.factors), False)
    if default == "none" and not isinstance(stated, str):
        return _changed(panel, further, stated)
    return _changed(panel, _changed(panel, further, default), stated)


def _changed(panel: Panel, sharing: Mapping[str, bool], stated: Effects) -> dict[str, bool]:
    if isinstance(stated, str):
        validation.choice("effects", stated, ["shared", "by_quantile", "none"])
        further = {name: shared for name, shared in sharing.items() if name != EFFECTS}
        return further if stated == "none" else {EFFECTS: stated == "shared"} | further
    if not isinstance(stated, Mapping):
        raise DataError(f'effects is "shared", "by_quantile" or a dict by block, not {stated!r}.')
    changed = dict(sharing)
    for name, how in stated.items():
        validation.choice(f"effects[{name!r}]", how, ["shared", "by_quantile"])
        known = blocks.named(name, list(sharing), panel)
        if known is None:
            choices = validation.listing(map(repr, sharing)) if sharing else "none"
            raise DataError(f"effects= names {name!r}, and the model's blocks are {choices}.")
        changed[known] = how == "shared"
    return changed
