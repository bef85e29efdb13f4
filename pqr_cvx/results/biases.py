"""What a summary and a table say, unasked, of biases that the model's effects can cause."""

from pqr_cvx.errors import InferenceError
from pqr_cvx.inference.jackknife import Jackknife
from pqr_cvx.results.point import PointEstimates
from pqr_cvx.validation import listing

PREMISE = "Shared effects assume that individuals differ in level, not in spread."


def unequal_spreads(fit: PointEstimates, only_if_found: bool = False) -> list[str]:
    """Whether individuals' spreads follow a regressor, where the quantiles share the effects."""
    if not (fit.method.shares_effects and fit._predicts):
        return []
    try:
        moments = fit._spread_moments
    except InferenceError as reason:
        return [] if only_if_found else [f"{PREMISE} That was not checked. {reason}"]
    if suspects := moments.suspects():
        return [
            f"{PREMISE} Here their spread follows their mean of {listing(suspects)}, which biases "
            'the outer quantiles. Use LocationScale, or PanelQR with effects="by_quantile" or '
            "correlated=True."
        ]
    return [] if only_if_found else [f"{PREMISE} No spread was found to follow a regressor's mean."]


def lagged_outcome(fit: PointEstimates) -> list[str]:
    """The bias of order 1/T in a lagged outcome that is not instrumented."""
    instrumented = [fit.panel.terms[j] for j in fit.panel.source.endogenous]
    lagged = [term for term in fit.sample.lagged_outcome if term not in instrumented]
    if not lagged or not fit._model.has_free_effects:
        return []
    remedy = "Use .jackknife(), or InstrumentalQR with a lagged regressor."
    if isinstance(fit.method, Jackknife):
        remedy = "The jackknife removes that only if both halves have the same dynamics."
    return [
        f"With free effects, a lagged outcome ({listing(lagged)}) is biased by order 1/T. {remedy}"
    ]
