"""Pooled fits with many rows, quantiles or columns, against the specialists' packages."""

import importlib.util
from collections.abc import Iterator
from functools import partial

import numpy as np

import pqr_cvx as pq
from pqr_cvx.experiments.benchmark import inputs, quantreg
from pqr_cvx.experiments.benchmark.clock import Timing, compared, fastest, gap


def _by_quantes(panel: pq.Panel) -> tuple[float, float]:
    """The seconds from arrays to a smoothed median, and its check loss."""
    from quantes.linear import low_dim

    X = np.ascontiguousarray(panel.X[:, 1:])
    seconds, fit = fastest(lambda: low_dim(X, panel.y).fit(), 5)
    return seconds, np.abs(fit["res"]).sum() / 2


def _job(N: int, p: int, count: int, is_awkward: bool, peers: list[str]) -> Iterator[Timing]:
    """Each timing is a new model's first fit, which includes the check of its rank."""
    formula, data = inputs.cross_section(N, p, is_awkward)
    build = partial(pq.QuantReg, formula, data, quantiles=np.arange(1, count + 1) / (count + 1))
    ours, fit = min((fastest(build().fit, 1) for _ in range(5)), key=lambda timing: timing[0])
    building, model = fastest(build)
    work = f"{count} quantiles" if count > 1 else "The median"
    work += f", {N:,} × {p}" + (", awkward" if is_awkward else "")
    for peer in peers:
        if peer == "quantes" and importlib.util.find_spec(peer):
            seconds, objective = _by_quantes(model.panel)
        elif peer != "quantes" and quantreg.installed(peer if peer == "conquer" else "quantreg"):
            seconds, objective = quantreg.solve_pooled(peer, model.panel, count)
        else:
            continue
        row = compared(f"{work}, against {peer}", ours, seconds, gap([fit], [objective]))
        yield row | {"building our model (s)": building}


def rows(quick: bool) -> Iterator[Timing]:
    for N in [100_000] if quick else [100_000, 1_000_000]:
        yield from _job(N, 10, 1, False, ["pfn"])
    for N, p in [(5000, 10)] if quick else [(5000, 10), (50_000, 20)]:
        for is_awkward in False, True:
            yield from _job(N, p, 99, is_awkward, ["pfnb"])
    for N, p in (
        [(5000, 200)] if quick else [(5000, 200), (20_000, 200), (10_000, 500), (50_000, 500)]
    ):
        for is_awkward in [False, True] if N == 20_000 else [False]:
            yield from _job(N, p, 1, is_awkward, ["quantes", "conquer"])
