"""What a summary or a table must say about a fit's standard errors."""

import re
from collections.abc import Mapping

import numpy as np

from pqr_cvx.inference import clusters
from pqr_cvx.inference.uncertainty import UNIDENTIFIED
from pqr_cvx.model.blocks import PARAMS
from pqr_cvx.results.uncertain import UncertainEstimates
from pqr_cvx.validation import LEVEL, listing

FEW_DF = 10  # below this, a t distribution is far enough from the normal to be worth a note


def on_terms(fit: UncertainEstimates, shown: Mapping[str, str] | None = None) -> list[str]:
    """Sentences on errors that are withheld or weakly founded. ``shown`` maps terms to labels."""
    if fit.uncertainty is None:
        return []
    shown = {term: term for term in fit.panel.terms} if shown is None else shown
    at = [j for j, term in enumerate(fit.panel.terms) if term in shown]
    labels = np.array([shown[fit.panel.terms[j]] for j in at], object)
    margins, shape = fit.uncertainty.coefficients, fit.estimate.params.shape
    reasons = margins.reasons.reshape(shape)[at]
    given = reasons == ""

    lines = []
    for reason in dict.fromkeys(reasons[~given & (reasons != UNIDENTIFIED)]):
        names = [
            label
            if where.all()
            else f"{label} (τ = {', '.join(map(str, fit.loss.quantiles[where]))})"
            for label, where in zip(labels, reasons == reason, strict=True)
            if where.any()
        ]
        each = reason if len(names) == 1 else re.sub(r"\bit\b", "each", reason, count=1)
        lines.append(f"No standard error or p-value for {listing(names)}, because {each}.")

    reps, complete = fit.uncertainty.reps, margins.covariance.counts.max()
    counts = np.where(given, margins.covariance.counts.reshape(shape)[at], np.inf).min(axis=1)
    if (lost := counts < complete).any():
        names = [
            f"{t} ({n:.0f} of {reps})" for t, n in zip(labels[lost], counts[lost], strict=True)
        ]
        lines.append(
            f"Resting on fewer draws, as the others could not identify them: {listing(names)}. "
            'scheme="weights" loses none.'
        )

    df = np.where(given, margins.df.reshape(shape)[at], np.inf).min(axis=1)
    if (few := df < FEW_DF).any():
        names = [f"{t} ({n:.1f})" for t, n in zip(labels[few], df[few], strict=True)]
        lines.append(f"Few degrees of freedom, from few clusters or draws: {listing(names)}.")
    return lines


def on_model(fit: UncertainEstimates, shown: Mapping[str, str] | None = None) -> list[str]:
    """Sentences on what the errors of these terms, by default all, leave out."""
    panel, lines = fit.panel, []
    ways = fit._inference.ways
    timed = np.array(panel.terms)[clusters.only_over_time(panel)]
    if shown is not None:
        timed = timed[[term in shown for term in timed]]
    if len(timed) and not any(way.independent.contain(panel.period) for way in ways):
        assert panel.source.period_labels is not None
        names = listing(dict.fromkeys(LEVEL.sub("", term) for term in timed))
        lines.append(
            f"Varying only over time: {names}. These errors leave out shocks common to a period, "
            f'so theirs may be far too small. Add "{panel.source.period_labels.name}" to cluster=.'
        )
    if PARAMS in fit._model.penalized:
        lines.append(
            "The slopes are penalized. Their errors show how the shrunken estimates vary, and "
            "leave out the bias towards zero, so intervals need not cover the true slopes. "
            "A slope of zero is no evidence of no effect."
        )
    return lines
