"""The checks on a model's terms, which drop or refuse those that nothing identifies."""

from dataclasses import replace

import numpy as np

from pqr_cvx.arrays import Array, largest_by_column
from pqr_cvx.data import scaling
from pqr_cvx.data.panel import Panel
from pqr_cvx.data.sample import Sample
from pqr_cvx.errors import DataError
from pqr_cvx.identification import normalise
from pqr_cvx.identification.null_space import unheld_terms
from pqr_cvx.least_squares import collinearity
from pqr_cvx.least_squares.collinearity import Relations
from pqr_cvx.model.blocks import EFFECTS
from pqr_cvx.model.program import Program
from pqr_cvx.validation import listing


def without_idle_terms(sample: Sample, drop: bool) -> Sample:
    """The sample without individual means that add nothing, such as those of year dummies."""
    if sample.constant_terms and not drop:  # it makes no dummy, and would vanish unremarked
        raise DataError(
            f"{listing(sample.constant_terms)}: only one category is left in the complete rows. "
            "Remove it, or pass drop_absorbed=True."
        )
    if not sample.averaged or len(sample.panel.terms) > len(sample.panel.y):
        return sample
    idle = np.intersect1d(collinearity.relations(sample.panel, []).dependent, sample.averaged)
    if not len(idle):
        return sample
    return replace(sample.without(idle), dropped_terms=sample.dropped_terms)


def identified(
    sample: Sample, program: Program, drop: bool, remedy: str
) -> tuple[Sample, tuple[int, ...]]:
    """The sample with only the terms that this program identifies, and which of them are centred.

    Shared effects absorb only a term's common level, so such a term stays, with a weighted mean of
    zero over the quantiles. That is done on request, and always for the means of ``correlated=``.
    """
    panel = sample.panel
    if program.has_free_effects and panel.sizes.max() == 1:
        raise DataError(f"Each {sample.entity} has one row, so the effects would fit every row.")
    program = normalise.without_rows(program, normalise.seen_once(program))
    each, common = normalise.flat(program)
    if not (drop or len(each.dependent) or len(common.dependent)):
        return sample, ()
    if not drop:
        _refuse(sample, program, each, remedy)
        _refuse(sample, program, common.besides(sample.averaged), remedy)
        return sample, tuple(common.dependent.tolist())
    _refuse(sample, program, each.of(sample.averaged), remedy)
    dropped, centred = set(each.dependent.tolist()), set(common.dependent.tolist())
    if EFFECTS in program.penalized:
        fixed = set(_time_invariant(program).tolist()) - {*sample.averaged, *dropped}
        shared = program.block(EFFECTS).shared and len(program.loss.weights) > 1
        (centred if shared else dropped).update(fixed)
    smaller = sample.without(sorted(dropped)) if dropped else sample
    if bases := _bases(panel, common):
        smaller = smaller.measured_from(bases)
    return smaller, tuple(smaller.panel.terms.index(panel.terms[j]) for j in sorted(centred))


def refuse_unheld(program: Program, centred: tuple[int, ...]) -> None:
    """Refuse the terms that penalized effects absorb in a way that the penalty ignores."""
    if unheld := [program.panel.terms[j] for j in unheld_terms(program) if j not in centred]:
        raise DataError(
            f"The effects absorb {listing(unheld)}, and the penalty does not mind which of them "
            "takes it. Remove what is absorbed, or add a penalty on the effects' size, such as L2."
        )


def _bases(panel: Panel, common: Relations) -> dict[str, list[str]]:
    """Each base category that stays, with the dummies that sum with it to what the effects absorb.

    Left as they are, those dummies would each carry that sum's differences across quantiles.
    """
    bases, spare = {}, common.of(panel.source.spare)
    for j, relation in zip(spare.dependent, spare.null.T, strict=True):
        others = np.setdiff1d(np.flatnonzero(relation), j)
        if len(others) and np.allclose(relation[others], 1):
            bases[panel.terms[j]] = [panel.terms[k] for k in others]
    return bases


def _time_invariant(program: Program) -> Array:
    """The slopes whose columns do not vary within any individual."""
    panel = program.panel
    X, starts = panel.source.X[panel.rows], panel.starts[panel.entity]
    size = largest_by_column(X - X[np.zeros_like(starts)])
    fixed = largest_by_column(X - X[starts]) <= scaling.SINGULAR * size
    return np.flatnonzero(fixed[1:]) + 1


def _refuse(sample: Sample, program: Program, found: Relations, remedy: str) -> None:
    if not len(found.dependent):
        return
    panel, terms = program.panel, np.array(program.panel.terms)
    if len(terms) > len(panel.y):
        raise DataError(
            f"The design has {len(terms):,} columns and only {len(panel.y):,} complete rows. "
            'Penalize the slopes, as with L1(1, on="slopes").'
        )
    collinear = found.of(collinearity.relations(panel, []).dependent)
    if len(collinear.dependent):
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
        f"{_cause(sample, program, found)} {listing(terms[found.dependent])}. Remove what is "
        f"absorbed, or pass drop_absorbed=True{remedy}."
    )


def _cause(sample: Sample, program: Program, found: Relations) -> str:
    """Which effects absorb these terms, as the start of a sentence that ends with their names."""
    terms, panel = np.array(program.panel.terms), program.panel
    culprits = program.free
    for block in program.free:
        if np.isin(found.dependent, collinearity.relations(panel, [block]).dependent).all():
            culprits = [block]
            break
    names = [b.title for b in culprits]
    if len(culprits) > 1:
        involved = listing(terms[found.involved], 12)
        return f"The effects of {listing(names)} explain {involved}, and so absorb"
    alone = np.count_nonzero(found.null, axis=0) == 1
    causes = []
    if alone.any():
        verb = "does" if alone.sum() == 1 else "do"
        causes.append(f"{listing(terms[found.dependent[alone]])} {verb} not vary within {names[0]}")
    if not alone.all():
        group = listing(terms[found.where(~alone).involved], 12)
        causes.append(f"a combination of {group} does not vary within {names[0]}")
    whose = "the individual effects" if culprits[0].name == EFFECTS else "its effects"
    return f"{', and '.join(causes)}, so {whose} absorb"
