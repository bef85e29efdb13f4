"""Resampling schemes. Each draws a panel from a panel."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pqr_cvx.arrays import Array, ranges
from pqr_cvx.data.panel import Panel
from pqr_cvx.inference.clusters import Clusters, listed


@dataclass(frozen=True, eq=False)
class Scheme(ABC):
    panel: Panel
    clusters: Clusters

    @abstractmethod
    def draw(self, rng: np.random.Generator) -> Panel:
        """One resample."""


class Pairs(Scheme):
    """Draw clusters of whole individuals with replacement.

    One drawn twice is two: it gets two effects, and two shares of the penalty. So does every level
    of a block that lies within the clusters.
    """

    def draw(self, rng: np.random.Generator) -> Panel:
        return self.of(self.drawn(rng))

    def drawn(self, rng: np.random.Generator) -> Array:
        return rng.integers(self.clusters.count, size=self.clusters.count)

    def of(self, drawn: Array) -> Panel:
        """The panel of these clusters, in this order."""
        members, starts, sizes = self._members
        individuals = members[ranges(starts[drawn], sizes[drawn])]
        return self._nested.take(individuals, np.repeat(np.arange(len(drawn)), sizes[drawn]))

    @cached_property
    def _members(self) -> tuple[Array, Array, Array]:
        """The individuals, cluster by cluster, and each cluster's first place and size."""
        order = listed(self.panel)
        codes = self.clusters.codes[self.panel.starts[order]]
        sizes = np.bincount(codes)
        return order[np.argsort(codes, kind="stable")], np.cumsum(sizes) - sizes, sizes

    @cached_property
    def _nested(self) -> Panel:
        factors = (replace(f, nested=self.clusters.contain(f.codes)) for f in self.panel.factors)
        return replace(self.panel, factors=tuple(factors))


class Counts(Pairs):
    """The same draws as whole-number weights, so that copies share one effect."""

    def draw(self, rng: np.random.Generator) -> Panel:
        counts = np.bincount(self.drawn(rng), minlength=self.clusters.count)
        return self.panel.reweighted(counts[self.clusters.codes].astype(float))


class Weights(Scheme):
    """Give each cluster an Exp(1) weight, which loses no individual, category or link.

    For blocks of b periods, a period's weight is the sum of b consecutive Gamma(1 / b) draws. It
    is still Exp(1), and two periods h apart have weights with a correlation of 1 - h / b.
    """

    def draw(self, rng: np.random.Generator) -> Panel:
        count, block = self.clusters.count, self.clusters.block
        parts = rng.gamma(1 / block, size=count + block - 1)
        weights = np.convolve(parts, np.ones(block), mode="valid")
        return self.panel.reweighted(weights[self.clusters.codes])
