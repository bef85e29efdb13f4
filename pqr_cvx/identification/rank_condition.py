"""The first step of a fit: refuse, or on request drop, the terms that are not identified."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pqr_cvx.arrays import Array, largest_by_column
from pqr_cvx.data.panel import Panel
from pqr_cvx.data.sample import Sample
from pqr_cvx.errors import DataError
from pqr_cvx.identification.null_space import NullSpace, absorbed_despite_penalty
from pqr_cvx.identification.singletons import Singletons
from pqr_cvx.least_squares.collinearity import Dependencies, dependencies
from pqr_cvx.model.blocks import EFFECTS
from pqr_cvx.model.program import Program
from pqr_cvx.tolerances import SINGULAR
from pqr_cvx.validation import listing

MAX_NAMED = 12  # terms in one message


class Identified(NamedTuple):
    """A sample whose terms are all identified, once the ``centred`` ones have Σ_k w_k β_k = 0."""

    sample: Sample
    centred: tuple[int, ...]


def identify(sample: Sample, program: Program, *, drop: bool, remedy: str = "") -> Identified:
    """Return a sample whose terms are all identified, or raise an error that names the others.

    Shared effects absorb only the mean of a term's coefficients over the quantiles, so such a term
    can stay if it is *centred*: restricted to Σ_k w_k β_k = 0. With ``drop``, unidentified terms
    are dropped or centred instead of refused. The means that ``correlated=`` adds are centred even
    without ``drop``. ``remedy`` is a further suggestion, which is appended to the error message.
    """
    if program.has_free_effects and sample.panel.sizes.max() == 1:
        raise DataError(f"Each {sample.entity} has one row, so the effects would fit every row.")

    informative = Singletons.of(program).informative
    null_space = NullSpace(informative)
    if drop:
        _refuse(sample, informative, null_space.per_quantile.solved_for(sample.averaged), remedy)
        found = _drop_and_centre(sample, null_space)
    elif not null_space.nullity:
        found = Identified(sample, ())
    else:
        _refuse(sample, informative, null_space.per_quantile, remedy)
        _refuse(sample, informative, null_space.joint.besides(sample.averaged), remedy)
        found = Identified(sample, tuple(null_space.joint.dependent.tolist()))

    if found.sample is not sample:
        program = program.on(found.sample.panel)
    absorbed = absorbed_despite_penalty(program, found.centred)
    if len(absorbed):
        raise DataError(_null_space_message(program, absorbed))
    return found


def without_redundant_means(sample: Sample, drop: bool) -> Sample:
    """Drop the collinear means of ``correlated=``, such as a year dummy's in a balanced panel."""
    if sample.constant_terms and not drop:  # such a term has no dummy, and would vanish silently
        raise DataError(
            f"{listing(sample.constant_terms)}: only one category is left in the complete rows. "
            "Remove it, or pass drop_absorbed=True."
        )
    if not sample.averaged or len(sample.panel.terms) > len(sample.panel.y):
        return sample
    redundant = dependencies(sample.panel, []).solved_for(sample.averaged).dependent
    if not len(redundant):
        return sample
    return replace(sample.without(redundant), dropped_terms=sample.dropped_terms)


# Dropping


def _drop_and_centre(sample: Sample, null_space: NullSpace) -> Identified:
    program, panel = null_space.program, sample.panel
    dropped = set(null_space.per_quantile.dependent.tolist())
    centred = set(null_space.joint.dependent.tolist())
    if EFFECTS in program.penalized:  # drop or centre time-invariant terms, as under free effects
        time_invariant = set(_time_invariant(panel).tolist()) - {*sample.averaged, *dropped}
        if program.block(EFFECTS).shared and len(program.loss.weights) > 1:
            centred |= time_invariant
        else:
            dropped |= time_invariant

    if len(dropped) == len(panel.terms):
        raise DataError(f"The effects absorb every term: {listing(panel.terms)}.")

    references = _reference_levels(panel, null_space.joint)
    if dropped or references:
        # The reduced sample is cached, so that the fits along a path share it and its own cache.
        key = ("identified", frozenset(dropped), *references.items())
        if key not in panel.cache:
            smaller = sample.without(sorted(dropped))
            panel.cache[key] = smaller.measured_from(references) if references else smaller
        sample = panel.cache[key]
    positions = [sample.panel.terms.index(panel.terms[j]) for j in sorted(centred)]
    return Identified(sample, tuple(positions))


def _time_invariant(panel: Panel) -> Array:
    """The slopes whose columns do not vary within any individual."""
    X, first_rows = panel.source.X[panel.rows], panel.starts[panel.entity]
    within = largest_by_column(X - X[first_rows])
    overall = largest_by_column(X - X[np.zeros_like(first_rows)])
    return np.flatnonzero((within <= SINGULAR * overall)[1:]) + 1


def _reference_levels(panel: Panel, joint: Dependencies) -> dict[str, tuple[str, ...]]:
    """For each centred reference dummy, the dummies that add up with it to an absorbed column.

    In an event study that column marks the treated. The dummies are recoded as differences from the
    reference level, or each would pick up the treated group's greater spread across quantiles.
    """
    references, found = {}, joint.solved_for(panel.source.reference_columns)
    for j, vector in zip(found.dependent, found.vectors.T, strict=True):
        others = np.setdiff1d(np.flatnonzero(vector), j)
        if len(others) and np.allclose(vector[others], 1):
            references[panel.terms[j]] = tuple(panel.terms[k] for k in others)
    return references


# Refusing


def _refuse(sample: Sample, program: Program, found: Dependencies, remedy: str) -> None:
    """Raise an error that gives the simplest cause of these dependencies, if there are any."""
    if not found.nullity:
        return
    panel, terms = program.panel, np.array(program.panel.terms)
    if len(terms) > len(panel.y):
        raise DataError(
            f"The design has {len(terms):,} columns and only {len(panel.y):,} complete rows. "
            'Penalize the slopes, as with L1(1, on="slopes").'
        )
    collinear = found.solved_for(dependencies(panel, []).dependent)
    if collinear.nullity:
        raise DataError(
            f"{listing(terms[collinear.dependent])}: constant, or collinear with other columns "
            f"(the relation involves {listing(terms[collinear.involved])}). Remove the surplus, or "
            "pass drop_absorbed=True to keep columns from left to right."
        )
    if np.isin(found.dependent, sample.averaged).all():
        raise DataError(
            "Free effects absorb the means that correlated= adds, unless several quantiles share "
            "them. Shrink the effects with a penalty such as L1(0.5), or leave correlated= out."
        )
    raise DataError(
        f"{_absorption_message(program, found)}. Remove what is absorbed, or pass "
        f"drop_absorbed=True{remedy}."
    )


def _absorption_message(program: Program, found: Dependencies) -> str:
    """A sentence that says which free effects absorb which terms."""
    terms, blocks = np.array(program.panel.terms), program.free
    absorbed = listing(terms[found.dependent])
    enough = [b for b in blocks if not found.besides(dependencies(b.panel, [b]).dependent).nullity]
    if not enough and len(blocks) > 1:
        names = listing([block.title for block in blocks])
        involved = listing(terms[found.involved], MAX_NAMED)
        return f"The effects of {names} explain {involved}, and so absorb {absorbed}"

    block = (enough or blocks)[0]
    alone, causes = np.count_nonzero(found.vectors, axis=0) == 1, []
    if alone.any():
        verb = "does" if alone.sum() == 1 else "do"
        invariant = listing(terms[found.dependent[alone]])
        causes.append(f"{invariant} {verb} not vary within {block.title}")
    if not alone.all():
        combined = listing(terms[found.where(~alone).involved], MAX_NAMED)
        causes.append(f"a combination of {combined} does not vary within {block.title}")
    effects = "the individual effects" if block.name == EFFECTS else "its effects"
    return f"{', and '.join(causes)}, so {effects} absorb {absorbed}"


def _null_space_message(program: Program, absorbed: Array) -> str:
    names = listing(np.array(program.panel.terms)[absorbed])
    if dependencies(program.panel, []).solved_for(absorbed).nullity == len(absorbed):
        return (
            f"{names}: collinear with other columns, and the penalty does not tell them apart. "
            "Remove the surplus, or add a penalty on the slopes' size, such as L2."
        )
    return (
        f"The effects absorb {names}, and the penalty does not change when they do, at one "
        "quantile or more. Remove what is absorbed, or add a penalty on the effects' size, such "
        "as L2."
    )
