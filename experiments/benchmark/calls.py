"""Every public call, on a small input, a usual one, and one of ten times that size."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import cvxpy as cp
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import pqr_cvx as pq
from pqr_cvx.experiments.benchmark import inputs
from pqr_cvx.experiments.benchmark.clock import Call, Timing, fastest
from pqr_cvx.experiments.benchmark.inputs import LASSO, QUARTILES
from pqr_cvx.experiments.benchmark.structure import no_crossing

TAUS = QUARTILES["quantiles"]


def _data(n: int, T: int) -> tuple[str, pd.DataFrame]:
    formula, data = inputs.synthetic(n, T, 4, seed=7)
    noise = np.random.default_rng(0).normal(size=len(data))
    return formula, data.assign(region=data.id % 25, z=data.x0 + noise)


def _fits(n: int, T: int) -> dict[str, Call]:
    formula, data = _data(n, T)

    def panel(more: str = "", **options: Any) -> pq.PanelQR:
        return pq.PanelQR(formula + more, data, "id", "t", **QUARTILES, **options)

    model, varying = panel(), panel(effects="by_quantile")
    ring = [(i, (i + 1) % n) for i in range(n)]
    penalties = {
        "L1": LASSO,
        "L2": pq.L2(),
        "Custom Huber": pq.Custom(lambda a: cp.sum(cp.huber(a))),
        "GroupLasso": pq.GroupLasso(0.5, groups="region"),
        "Fused, 5 neighbours": pq.Fused(neighbours=5),
        "Fused, a ring": pq.Fused(n / 4, edges=ring),
        "L1 on the slopes": pq.L1(5, on="slopes"),
        "AdaptiveL1": pq.AdaptiveL1(0.5),
        "SCAD": pq.SCAD(0.5),
    }
    return {
        "PanelQR(...)": panel,
        "PanelQR(...) with C(t)": partial(panel, "+ C(t)"),
        "PanelQR(...) with a lag and a block": partial(panel, "+ lag(x0) | region:t"),
        "fit()": model.fit,
        **{f"fit, {name}": partial(model.fit, penalty) for name, penalty in penalties.items()},
        "Correlated effects": lambda: panel(correlated=True).fit(LASSO),
        "Effects by quantile, L1": partial(varying.fit, LASSO),
        "Effects by quantile, GroupLasso": partial(varying.fit, pq.GroupLasso(0.3)),
        "Region-by-period effects": panel("| region:t").fit,
        "Individual slopes, L2": partial(panel("| id[x0]").fit, pq.L2(on="id[x0]")),
        "Expectile": partial(panel(loss=pq.Expectile()).fit, LASSO),
        "Smoothed": partial(panel(loss=pq.Smoothed()).fit, LASSO),
        "Non-crossing": panel(constraints=no_crossing).fit,
        "problem": partial(model.problem, LASSO),
    }


def _estimators(n: int, T: int) -> dict[str, Call]:
    formula, data = _data(n, T)
    grouped = pq.simulate.Design(n, 30, effects="grouped", beta=1).draw(7)
    instrumented = "y ~ x1 + x2 + x3 + [x0 ~ z]"
    kinds = (pq.QuantReg, pq.Canay, pq.LocationScale, pq.UnconditionalQR)
    return {kind.__name__: kind(formula, data, "id", quantiles=TAUS).fit for kind in kinds} | {
        "PanelLS": pq.PanelLS(formula, data, "id").fit,
        "Powell": pq.Powell(formula, data, "id", "t", quantiles=TAUS).fit,
        "InstrumentalQR, the median": pq.InstrumentalQR(instrumented, data, "id").fit,
        "GroupedQR, T = 30": pq.GroupedQR("y ~ x", grouped, "id").fit,
        "GroupedQR, n_groups=3, T = 30": pq.GroupedQR("y ~ x", grouped, "id", n_groups=3).fit,
    }


def _repeats(n: int, T: int) -> dict[str, Call]:
    model = pq.PanelQR(*_data(n, T), "id", "t", **QUARTILES)
    fit, free = model.fit(LASSO), model.fit()
    return {
        "path, 25 points": partial(model.path, pq.L1()),
        **{f"select, {by}": partial(model.select, pq.L1(), by) for by in ("lamarche", "bic", "cv")},
        "select, from a rolling origin": partial(model.select, pq.L1(), split="forward"),
        "sweep_weights, 17 points": partial(model.sweep_weights, LASSO),
        "bootstrap, 20 draws": partial(fit.bootstrap, 20),
        "bootstrap, 20 draws, conventional": partial(fit.bootstrap, 20, conventional=True),
        "bootstrap, 20 draws of a statistic": partial(
            fit.bootstrap, 20, statistic=lambda draw: draw.effects.var()
        ),
        "bootstrap, 20 sets of weights": partial(fit.bootstrap, 20, scheme="weights"),
        "bootstrap, 20 two-way draws": partial(fit.bootstrap, 20, cluster=["id", "t"]),
        "test_shrinkage_bias, 20 draws": partial(fit.test_shrinkage_bias, reps=20),
        "test_shared_effects, 20 draws": partial(free.test_shared_effects, reps=20),
        "jackknife": free.jackknife,
    }


def _reports(n: int, T: int) -> dict[str, Call]:
    formula, data = _data(n, T)
    model = pq.PanelQR(formula, data, "id", "t", **QUARTILES)
    bootstrapped, path = model.fit(LASSO).bootstrap(20), model.path(pq.L1())
    new = data.assign(id=data.id + n)

    def drawn(plot: Callable[..., Any]) -> Call:
        return lambda: plot(ax=Figure().subplots()).figure.draw_without_rendering()

    return {
        "asymptotic, cluster": pq.QuantReg(formula, data, "id", quantiles=TAUS).fit().asymptotic,
        "wald_test": partial(bootstrapped.wald_test, "x0 = x1"),
        "test_equal_slopes": bootstrapped.test_equal_slopes,
        "lincom": partial(bootstrapped.lincom, "x0 + 2*x1"),
        "conf_int, uniform": partial(bootstrapped.conf_int, method="uniform"),
        "predict": partial(bootstrapped.predict, data),
        "predict, for new individuals": partial(bootstrapped.predict, new, unseen="population"),
        "predictions, 100 rows": partial(
            bootstrapped.predictions, new.head(100).drop(columns="id")
        ),
        "prediction_interval": partial(bootstrapped.prediction_interval, data.assign(t=T)),
        "marginal_effects": partial(bootstrapped.marginal_effects, "x0"),
        "fitted_curve": partial(bootstrapped.fitted_curve, "x0"),
        "resids": lambda: bootstrapped.resids,
        "summary": lambda: str(bootstrapped.summary()),
        "table, as LaTeX": lambda: pq.table([bootstrapped, bootstrapped]).to_latex(),
        "plot": drawn(partial(bootstrapped.plot, "x0")),
        "plot, every coefficient": lambda: bootstrapped.plot().draw_without_rendering(),
        "path.plot_effects": drawn(path.plot_effects),
    }


def rows(quick: bool) -> Iterator[Timing]:
    seconds: dict[str, dict[str, float]] = {}
    for n, T in [(60, 7)] if quick else [(60, 7), (500, 12), (5000, 12)]:
        column = seconds[f"{n:,} × {T} (s)"] = {}
        for section in (_fits, _estimators, _repeats, _reports):
            column |= {name: fastest(call, 3, 0.5)[0] for name, call in section(n, T).items()}
    for call, row in pd.DataFrame(seconds).iterrows():
        yield {"call": call, **row.to_dict()}
