"""Clusters: the groups of rows that inference takes to be independent of one another."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from pqr_cvx import validation
from pqr_cvx.arrays import Array, Indicators, dense, lies_within, ranges
from pqr_cvx.data.panel import Panel
from pqr_cvx.errors import DataError, InferenceError
from pqr_cvx.tolerances import SINGULAR

Cluster = str | Sequence[str] | None  # what a user gives as cluster=
ROW = "row"  # the name of the clustering in which each row stands alone


@dataclass(frozen=True, eq=False)
class Clusters:
    """Each row's cluster, numbered from 0.

    If ``block`` exceeds 1, the clusters are periods in order of time, and those less than
    ``block`` apart may be dependent.
    """

    codes: Array
    name: str
    block: int = 1

    @cached_property
    def count(self) -> int:
        return int(self.codes.max()) + 1

    @property
    def label(self) -> str:
        """Such as ``state (50)``, for a regression table."""
        blocks = f", blocks of {self.block}" if self.block > 1 else ""
        return f"{self.name} ({self.count:,}{blocks})"

    @property
    def unit(self) -> str:
        """What a message calls one of them."""
        return ROW if self.name == ROW else f"cluster of {self.name}"

    @cached_property
    def independent(self) -> "Clusters":
        """The units that count as independent: the clusters, or non-overlapping blocks of them."""
        if self.block == 1:
            return self
        blocks = self.count // self.block
        return Clusters(self.codes * blocks // self.count, self.name)

    def contain(self, levels: Array) -> bool:
        """Whether these levels, given by row, are nested in the clusters."""
        return self.block == 1 and lies_within(levels, self.codes)

    def intersection(self, other: "Clusters") -> "Clusters":
        """The cells of a two-way clustering."""
        first, second = self.independent, other.independent
        cells = np.unique(first.codes * second.count + second.codes, return_inverse=True)[1]
        return Clusters(cells, f"{self.name}:{other.name}")

    def sums(self, rows: Array) -> Array:
        """Each cluster's sum of a dense or sparse matrix's rows, in order of first appearance."""
        if self.count == len(self.codes):
            return rows
        contiguous = len(self._run_starts) == self.count
        if contiguous and isinstance(rows, np.ndarray) and rows.flags.f_contiguous:
            return np.add.reduceat(rows.T, self._run_starts, axis=-1, dtype=float).T
        return self._membership @ rows

    @cached_property
    def _run_starts(self) -> Array:
        """The rows at which the cluster changes."""
        return np.append(0, np.flatnonzero(self.codes[1:] != self.codes[:-1]) + 1)

    @cached_property
    def _membership(self) -> Any:
        """A sparse matrix of clusters by rows."""
        return Indicators(pd.factorize(self.codes)[0], self.count).tocsr().T


def canonical_order(panel: Panel) -> Array:
    """The individuals by their first outcome, so that seeded draws do not depend on their ids."""
    return np.argsort(panel.y[panel.starts[:-1]], kind="stable")


def canonical_rows(panel: Panel) -> Array:
    """The rows, with the individuals in canonical order."""
    order = canonical_order(panel)
    return ranges(panel.starts[order], panel.sizes[order])


def by_individual(panel: Panel) -> Clusters:
    """Each individual as a cluster."""
    name = panel.source.entity_labels.name
    ranks = canonical_order(panel).argsort()
    return Clusters(ranks.repeat(panel.sizes), ROW if name is None else str(name))


def by_row(panel: Panel) -> Clusters:
    """Each row as a cluster."""
    return Clusters(np.arange(len(panel.y)), ROW)


def clusterings(panel: Panel, cluster: Cluster, block: int | None = None) -> tuple[Clusters, ...]:
    """What a user's ``cluster=`` and ``block=`` ask for: one clustering, or two."""
    names = [] if cluster is None else _column_names(cluster)
    found = [_by_column(panel, name) for name in names] or [by_individual(panel)]
    if block is not None:
        time = _time_column(panel, names)
        found[names.index(time)] = _by_period(panel, time, validation.count("block", block))
    for clusters in found:
        if clusters.count < 2 * clusters.block:
            raise InferenceError(
                f"Standard errors need at least two individuals, clusters or blocks of periods, "
                f"and there is only {clusters.label}."
            )
    return tuple(found)


def _column_names(cluster: Cluster) -> list[str]:
    names: list[Any] = list(cluster) if isinstance(cluster, list | tuple) else [cluster]
    are_text = all(isinstance(name, str) for name in names)
    if not are_text or len(names) not in (1, 2) or len(set(names)) < len(names):
        raise DataError(
            'cluster= names one column, the cells of two as in "region:year", or two different '
            'columns for two-way errors: ["id", "year"].'
        )
    return names


def _by_column(panel: Panel, name: str) -> Clusters:
    """A column's values, or the cells of several as in "region:year".

    They are numbered as they first appear among the individuals in canonical order.
    """
    is_column = name in panel.source.frame.names
    columns = [name] if is_column else [column.strip() for column in name.split(":")]
    rows = canonical_rows(panel)
    cells = np.zeros(len(rows), np.int64)
    for column in columns:
        codes, labels = pd.factorize(panel.column(column)[rows])
        if missing := int((codes < 0).sum()):
            raise DataError(
                f"Clustering needs a label on every row, and {column} lacks {missing:,}."
            )
        cells[rows] = pd.factorize(cells[rows] * len(labels) + codes)[0]
    return Clusters(cells, name)


def _time_column(panel: Panel, names: list[str]) -> str:
    """The one of the cluster columns whose periods ``block=`` joins."""
    periods = panel.source.period_labels
    if periods is not None and periods.name in names:
        return str(periods.name)
    if len(names) != 1:
        raise DataError(
            'block= counts periods. Name them, as in cluster="year", block=5. With two '
            "clusters, one must be the model's time=."
        )
    return names[0]


def _by_period(panel: Panel, name: str, block: int) -> Clusters:
    """Periods in order of time. A model with no ``time=`` may take them from any column."""
    periods = panel.source.period_labels
    if periods is not None and periods.name == name and panel.source.chronological:
        times = panel.period
    else:
        times = panel.column(name)
        if periods is not None or times.dtype.kind not in "iufM":
            raise DataError(
                f"block= joins consecutive periods, so {name} must be the model's time=, held as "
                "numbers, dates or an ordered Categorical."
            )
    return Clusters(np.unique(times, return_inverse=True)[1], name, block)


def period_dummies(panel: Panel) -> Array:
    """By term: whether it is nonzero in all the rows of one period, and in no others."""
    if panel.source.period is None:
        return np.zeros(len(panel.terms), bool)
    return dummies_of(panel, panel.period)


def dummies_of(panel: Panel, groups: Array) -> Array:
    """By term: whether it is nonzero in all the rows of one of these groups, and in no others."""
    rows = np.bincount(groups)
    nonzero = panel.source.X[panel.rows] != 0
    counts = dense(Indicators(groups, len(rows)).tocsr().T @ nonzero)  # groups by terms
    return (np.count_nonzero(counts, axis=0) == 1) & (counts == rows[:, None]).any(axis=0)


def share_common_to_periods(panel: Panel, term: int, within: bool) -> float:
    """The share of a term's variance, ``within`` individuals or in all, that periods explain.

    It is an adjusted R². Under shocks common to a period, errors by individual are too small for a
    term with a large share.
    """
    x = dense(panel.source.X[:, [term]])[panel.rows, 0]
    varying, rows = panel.within(x) if within else x - x.mean(), np.bincount(panel.period)
    periods, total = np.count_nonzero(rows), varying @ varying
    if np.ptp(varying) <= SINGULAR * np.ptp(x) or periods in (1, len(x)):
        return 0.0
    explained = (np.bincount(panel.period, varying) ** 2 / np.maximum(rows, 1)).sum()
    return float(1 - (1 - explained / total) * len(x) / (len(x) - periods))
