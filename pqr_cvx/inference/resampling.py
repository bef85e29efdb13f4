"""How the bootstrap draws a panel, and which scheme is valid for a given method.

``Pairs`` draws clusters with replacement (Efron 1979). ``Counts`` computes the same draws faster,
as integer weights. ``Weights`` is the Bayesian bootstrap (Rubin 1981), for clusters that cannot be
drawn. ``scheme_for`` chooses among them from the structure of the loss and of the penalty.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import cvxpy as cp
import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from pqr_cvx import validation
from pqr_cvx.arrays import Array, median, ranges, typical_size
from pqr_cvx.data.panel import Panel
from pqr_cvx.errors import InferenceError, PenaltyError
from pqr_cvx.fitting.convex import minimise
from pqr_cvx.fitting.estimate import origins
from pqr_cvx.fitting.method import Method
from pqr_cvx.inference.clusters import Clusters, canonical_order
from pqr_cvx.model import cvxpy_internals as internals
from pqr_cvx.model.blocks import PARAMS
from pqr_cvx.model.expressions import value_at
from pqr_cvx.model.program import Program, Variables
from pqr_cvx.solvers.canonicalize.penalty_structure import Structure
from pqr_cvx.tolerances import ROUNDING, SINGULAR, SOLVER


@dataclass(frozen=True, eq=False)
class Scheme(ABC):
    """A way to resample a panel's clusters."""

    panel: Panel
    clusters: Clusters

    @abstractmethod
    def draw(self, rng: np.random.Generator) -> Panel:
        """One resample."""


@dataclass(frozen=True, eq=False)
class Pairs(Scheme):
    """Draw clusters of whole individuals with replacement.

    An individual drawn twice becomes two, each with its own effect and its own part of the
    penalty. So does every level of a block that is nested in the clusters. With ``relabel``, the
    copies also differ in the entity's column and in the clusters', as under Stata's ``idcluster``.
    """

    relabel: bool = False

    def draw(self, rng: np.random.Generator) -> Panel:
        return self.of(rng.integers(self.clusters.count, size=self.clusters.count))

    def of(self, drawn: Array) -> Panel:
        """The panel of these clusters, in this order."""
        members, starts, sizes = self._members
        individuals = members[ranges(starts[drawn], sizes[drawn])]
        new_cluster = np.repeat(np.arange(len(drawn)), sizes[drawn])  # by individual
        panel = self._with_nesting.take(individuals, new_cluster)
        if not self.relabel:
            return panel
        entity = str(panel.source.entity_labels.name)
        labels = {self.clusters.name: new_cluster[panel.entity], entity: panel.entity}
        return replace(panel, relabelled=labels)

    @cached_property
    def _members(self) -> tuple[Array, Array, Array]:
        """The individuals sorted by cluster, and where each cluster starts, and its size."""
        order = canonical_order(self.panel)
        codes = self.clusters.codes[self.panel.starts[order]]
        sizes = np.bincount(codes)
        return order[np.argsort(codes, kind="stable")], np.cumsum(sizes) - sizes, sizes

    @cached_property
    def _with_nesting(self) -> Panel:
        """The panel, with each factor marked as nested in these clusters or not."""
        factors = (replace(f, nested=self.clusters.contain(f.codes)) for f in self.panel.factors)
        return self.panel.with_factors(tuple(factors))


class Reweighting(Scheme):
    """A scheme that keeps every row, and multiplies its weight by its cluster's multiplier."""

    @abstractmethod
    def multipliers(self, rng: np.random.Generator) -> Array:
        """One draw's multipliers, by cluster."""

    def draw(self, rng: np.random.Generator) -> Panel:
        return self.panel.reweighted(self.multipliers(rng).astype(float)[self.clusters.codes])


class Counts(Reweighting):
    """The draws of ``Pairs``, with each cluster weighted by the number of times that it is drawn.

    Every draw then reuses one compiled problem, in which about 37% of the rows have zero weight.
    """

    def multipliers(self, rng: np.random.Generator) -> Array:
        G = self.clusters.count
        return np.bincount(rng.integers(G, size=G), minlength=G)


class Weights(Reweighting):
    """Give each cluster an Exp(1) weight, so that no individual, category or link is lost.

    For blocks of b periods, a period's weight is the sum of b consecutive Gamma(1 / b) draws. It
    is still Exp(1), and two periods h apart have weights with a correlation of 1 - h / b.
    """

    def multipliers(self, rng: np.random.Generator) -> Array:
        count, block = self.clusters.count, self.clusters.block
        parts = rng.gamma(1 / block, size=count + block - 1)
        return np.convolve(parts, np.ones(block), mode="valid")


def scheme_for(
    method: Method, panel: Panel, clusters: Clusters, asked: str = "auto", weighted: bool = True
) -> Scheme:
    """Pairs, unless the clusters split individuals or the penalty is on a fixed graph.

    ``weighted`` says whether the statistic to be drawn treats a weight of 2 as two copies.
    """
    validation.choice("scheme", asked, ["auto", "pairs", "weights"])
    program, whole_individuals = method.program(panel), clusters.contain(panel.entity)
    if asked == "pairs" and not whole_individuals:
        raise InferenceError(
            f"The clusters of {clusters.name} split individuals or overlap, so they cannot be "
            'drawn. Use scheme="weights".'
        )
    couplings = _couplings(program, clusters)
    fixed_graph = any(coupling.is_fixed_graph() for coupling in couplings)
    if asked == "pairs" and fixed_graph:
        raise InferenceError(
            "Drawing individuals deletes over a third of the nodes of the penalty's graph, which "
            'overstates the errors. Use scheme="weights".'
        )
    drawable = whole_individuals and not fixed_graph
    if asked == "weights" or not drawable:
        _require_weights_valid(program, couplings, drawable)
        return Weights(panel, clusters)
    pairs = _exchangeable_pairs(program, clusters)
    if weighted and method.weights_are_copies and _counts_equal_copies(program, couplings, pairs):
        return Counts(panel, clusters)
    return pairs


def _single_terms(program: Program) -> list[Program]:
    """The program with one term of its penalty at a time, and with its constraints alone."""
    singles = [replace(program, penalty=part, constraints=None) for part in program.active]
    return [*singles, replace(program, penalty=None)] if program.constraints else singles


def _name(single: Program) -> str:
    return repr(single.penalty) if single.active else "A constraint"


# When weights are valid. Below, ``single`` is one of the programs from ``_single_terms``.


class _Coupling(NamedTuple):
    """How one term, written as a sum, couples the levels of a block nested in the clusters."""

    single: Program  # with that term, or the constraints, and nothing else
    block: str
    widest: int  # the most levels in one summand
    links: sparse.csr_array | None  # the pairs of levels that share a summand, unless it is wide
    across_clusters: bool  # whether a summand may involve two clusters

    def is_fixed_graph(self) -> bool:
        """Whether a penalty links some pairs of levels and not others, whatever the outcomes."""
        if not (self.single.active and self.across_clusters) or self.links is None:
            return False
        sizes = np.bincount(connected_components(self.links, directed=False)[1])
        if self.links.nnz == sizes @ (sizes - 1):  # cliques are groups, which a draw preserves
            return False
        panel = self.single.panel
        # A graph of nearest neighbours follows the outcomes, and each draw rebuilds it.
        permuted = panel.with_outcome(np.random.default_rng(0).permutation(panel.y))
        links = Structure.of(self.single.on(permuted)).coupling(self.block).links
        return links is not None and not ((links != 0) != (self.links != 0)).nnz


def _couplings(program: Program, clusters: Clusters) -> list[_Coupling]:
    couplings = []
    for single in _single_terms(program):
        for block in program.effect_blocks:
            involved = single.constraints or block.name in single.penalized
            if involved and clusters.contain(block.design.codes):
                widest, links = Structure.of(single).coupling(block.name)
                cluster = np.zeros(block.size, int)  # by level
                cluster[block.design.codes] = clusters.codes
                across = links is None or np.diff(cluster[np.array(links.nonzero())], axis=0).any()
                couplings.append(_Coupling(single, block.name, widest, links, bool(across)))
    return couplings


def _require_weights_valid(program: Program, couplings: list[_Coupling], drawable: bool) -> None:
    """A summand can take the weight of its one cluster, or of the two levels that it links."""
    if not program.loss.is_elementwise:
        raise InferenceError(
            f"The loss {program.loss!r} is not a sum of one function over the rows, so weights "
            'would misstate the errors. Use scheme="pairs", with clusters of whole individuals.'
        )
    for coupling in couplings:
        if coupling.across_clusters and coupling.widest > 2:
            advice = "Nor can they be drawn. Write it as a sum over pairs of levels."
            raise InferenceError(
                f"{_name(coupling.single)} ties {coupling.widest:,} levels together in one term, "
                "which cannot follow each one's weight, so weights would misstate the errors. "
                + ('Use scheme="pairs".' if drawable else advice)
            )


# When pairs are valid.


def _exchangeable_pairs(program: Program, clusters: Clusters) -> Pairs:
    """Pairs, provided that the loss, penalty and constraints treat the clusters as exchangeable.

    Copies get new ids if the ids serve only to tell individuals apart. They keep the sample's ids
    if the values of the ids matter, as when weights are looked up by id.
    """
    if not program.loss.is_exchangeable:
        raise InferenceError(
            f"The loss {program.loss!r} changes when the rows are reordered, so it holds data by "
            "position, which cannot follow a resample. Pass row weights as weights= instead."
        )
    pairs, singles = Pairs(program.panel, clusters), _single_terms(program)
    if not singles:
        return pairs
    relabelled = replace(pairs, relabel=True)
    try:
        if all(_is_exchangeable(program, single, relabelled) for single in singles):
            return relabelled
    except Exception:  # the user's code needs the sample's ids. Any other fault recurs below
        pass
    for single in singles:
        if not _is_exchangeable(program, single, pairs):
            raise PenaltyError(
                f"{_name(single)} changes when individuals are reordered, so it holds "
                "per-individual data that cannot follow a resample. Read that data from the panel "
                "(v.panel in a constraint):\n\n"
                "    class Mine(pq.Penalty):\n"
                "        def expression(self, effects, panel):\n"
                '            return cp.norm1(cp.multiply(panel.per_entity("column"), effects))'
            )
    return pairs


def _is_exchangeable(program: Program, single: Program, pairs: Pairs) -> bool:
    """Whether a term keeps its value when the clusters are permuted along with their effects."""
    order = np.random.default_rng(0).permutation(pairs.clusters.count)
    permuted = pairs.of(order)
    if (permuted.origin == program.panel.origin).all():  # by chance, with very few clusters
        permuted = pairs.of(np.roll(order, 1))
    if single.declare().own_variables:  # only the optimum says what values those should take
        before, after = (minimise(p).objective for p in (program, program.on(permuted)))
        return bool(np.isclose(before, after, rtol=SOLVER, atol=0))
    return _equal(_at_random_points(single, program.panel), _at_random_points(single, permuted))


# When counts solve the same problem as copies.


def _counts_equal_copies(program: Program, couplings: list[_Coupling], pairs: Pairs) -> bool:
    """Whether the objective is Σ_g f_g(cluster g's unknowns), plus terms that no draw changes.

    By convexity, m copies of a cluster then share one optimum, at which they add m f_g.
    """
    separable = program.loss.ignores_size and all(coupling.widest <= 1 for coupling in couplings)
    if program.constraints or not separable:
        return False
    return all(_is_additive(single, pairs) for single in _single_terms(program))


def _is_additive(single: Program, pairs: Pairs) -> bool:
    """Whether a separable term is additive over clusters. One divided by a sample mean is not.

    We split the sample in three: one cluster, the rest of its half, and the other half drawn twice.
    On a nested block the term's values must add up over the parts, and on any other be the same.
    """
    half = (pairs.clusters.count + 1) // 2
    one, rest, other_half = np.split(np.arange(pairs.clusters.count), [1, half])
    parts = [pairs.of(part) for part in (one, rest, other_half.repeat(2)) if len(part)]
    try:
        with np.errstate(all="ignore"):
            *once, twice = (_at_random_points(single, part) for part in parts)
    except Exception:  # the user's code cannot do without the other clusters
        return False
    whole = _at_random_points(single, single.panel)
    nested = [
        block.name != PARAMS and pairs.clusters.contain(block.design.codes)
        for block, _ in single.targets(single.active[0].on)
    ]
    if any(nested):
        return all(nested) and _equal(whole, sum(once) + twice / 2)
    return all(_equal(whole, part) for part in (*once, twice))


# Comparing a term with itself on another panel, as two functions of the unknowns.


def _at_random_points(single: Program, panel: Panel) -> Array:
    """A term's sorted entries on this panel, at three points: ordinary, large, and small positive.

    Each level has the same values in any resample. A penalty's own variables are held at one.
    """
    y, v = single.panel.y, single.on(panel).variables()
    origin = {PARAMS: np.arange(len(panel.terms)), **origins(panel)}
    scale, random = typical_size(y - median(y)), {}
    for seed, (name, variable) in enumerate(v.blocks.items()):
        shape = (origin[name].max() + 1, *variable.shape[1:])
        random[variable.id] = np.random.default_rng(seed).normal(0, scale, shape)[origin[name]]

    nodes, values = _expressions(v), []
    ones = {x.id: np.ones(x.shape) for node in nodes for x in node.variables()}
    for transform in (lambda a: a, lambda a: 1e3 * a, lambda a: np.abs(a) / 10):
        point = ones | {key: transform(value) for key, value in random.items()}
        entries = [np.ravel(value_at(node, point)) for node in nodes]
        values.append(np.sort(np.concatenate([np.zeros(0), *entries])))
    return np.array(values)


def _equal(one: Array, other: Array) -> bool:
    """Whether two results of ``_at_random_points`` differ by rounding error alone."""
    slack = ROUNDING * np.abs(one).sum(axis=1, where=np.isfinite(one), keepdims=True)
    return one.shape == other.shape and np.allclose(one, other, SINGULAR, slack, equal_nan=True)


def _expressions(v: Variables) -> list[cp.Expression]:
    """The penalty's terms, and what each constraint bounds."""
    program = v.program
    expressions = [program.expression(part, v) for part in program.active]
    for constraint in program.constraints_on(v):
        two_sided = isinstance(constraint, internals.Inequality | internals.Equality)
        expressions += [constraint.expr] if two_sided else constraint.args
    return expressions
