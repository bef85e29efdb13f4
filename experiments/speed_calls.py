"""Every public call on a small and a large input, and against Python's tools for the same job."""

import importlib.util
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import cvxpy as cp
import pandas as pd
from matplotlib.figure import Figure

import pqr_cvx as pq
from pqr_cvx.experiments.speed_inputs import fastest, synthetic
from pqr_cvx.experiments.speed_peers import QUARTILES

Call = Callable[[], Any]


def _jobs(n: int) -> list[tuple[str, Call, str, Callable[[Any], Any]]]:
    """A job, our call, a peer's module, and its call. Both sides start from the frame."""
    formula, data = synthetic(n, 10, 5)
    indexed, X = data.set_index(["id", "t"]), data.filter(like="x")
    full = formula.replace("~", "~ 1 +")

    def median() -> pq.Result:
        return pq.QuantReg(formula, data).fit().asymptotic()

    def sklearn(m: Any) -> Any:
        return m.QuantileRegressor(alpha=0, solver="highs-ipm").fit(X, data.y)

    def least_squares(model: Any) -> Call:
        return lambda: model(formula, data, "id", "t").fit().asymptotic("iid")

    return [
        (
            "Pooled median",
            median,
            "statsmodels.formula.api",
            lambda m: m.quantreg(formula, data).fit(),
        ),
        ("Pooled median", median, "sklearn.linear_model", sklearn),
        ("Pooled median", median, "pyfixest", lambda m: m.quantreg(formula, data, method="pfn")),
        (
            "Pooled least squares",
            least_squares(pq.PooledLS),
            "linearmodels",
            lambda m: m.PooledOLS.from_formula(full, indexed).fit(),
        ),
        (
            "Within",
            least_squares(pq.PanelLS),
            "linearmodels",
            lambda m: m.PanelOLS.from_formula(f"{full} + EntityEffects", indexed).fit(),
        ),
        (
            "Within",
            least_squares(pq.PanelLS),
            "pyfixest",
            lambda m: m.feols(f"{formula} | id", data),
        ),
        (
            "Random effects",
            lambda: pq.PanelLS(formula, data, "id", "t").fit(pq.L2(1)),
            "linearmodels",
            lambda m: m.RandomEffects.from_formula(full, indexed).fit(),
        ),
    ]


def against_python(quick: bool) -> Iterator[dict[str, Any]]:
    for n in [50] if quick else [50, 5000]:
        for job, ours, module, theirs in _jobs(n):
            package = module.partition(".")[0]
            if importlib.util.find_spec(package) is None:
                continue
            with warnings.catch_warnings(action="ignore"):
                peer, _ = fastest(partial(theirs, importlib.import_module(module)), 5, 10)
            seconds, _ = fastest(ours, 5)
            times = {"ours (s)": seconds, "peer (s)": peer, "ratio": peer / seconds}
            yield {"work": f"{job}, {10 * n:,} rows", "peer": package, **times}


def _calls(n: int, T: int) -> dict[str, Call]:
    formula, data = synthetic(n, T, 4, seed=7)
    data["region"] = data.id % 25
    planted = pq.simulate.Design(n, 30, effects="grouped", beta=1).draw(7)

    def panel(**options: Any) -> pq.PanelQR:
        return pq.PanelQR(formula, data, "id", "t", **QUARTILES, **options)

    def drawn(plot: Callable[..., Any]) -> Call:
        return lambda: plot(ax=Figure().subplots()).figure.draw_without_rendering()

    model, lasso, by_quantile = panel(), pq.L1(0.5), panel(effects="by_quantile")
    fit, free, path = model.fit(lasso), model.fit(), model.path(pq.L1())
    booted, pooled = fit.bootstrap(20), pq.QuantReg(formula, data, "id", quantiles=[0.25, 0.75])
    penalties = {
        "L1": lasso,
        "L2": pq.L2(),
        "Custom Huber": pq.Custom(lambda a: cp.sum(cp.huber(a))),
        "GroupLasso": pq.GroupLasso(0.5, groups="region"),
        "Fused, 5 neighbours": pq.Fused(neighbours=5),
        "L1 on the slopes": pq.L1(5, on="slopes"),
    }
    return {
        "PanelQR(...)": panel,
        "PanelQR(...) with C(t)": lambda: pq.PanelQR(f"{formula} + C(t)", data, "id"),
        "fit()": model.fit,
        **{f"fit, {name}": partial(model.fit, penalty) for name, penalty in penalties.items()},
        "Correlated effects": lambda: panel(correlated=True).fit(lasso),
        "Effects by quantile, L1": lambda: by_quantile.fit(lasso),
        "Effects by quantile, GroupLasso": lambda: by_quantile.fit(pq.GroupLasso(0.3)),
        "Non-crossing": panel(constraints=lambda v: [cp.diff(v.fitted, axis=1) >= 0]).fit,
        "QuantReg": pooled.fit,
        "Canay": pq.Canay(formula, data, "id", quantiles=[0.25, 0.5, 0.75]).fit,
        "GroupedQR, T = 30": pq.GroupedQR("y ~ x", planted, "id").fit,
        "GroupedQR, n_groups=3, T = 30": pq.GroupedQR("y ~ x", planted, "id", n_groups=3).fit,
        "problem": lambda: model.problem(lasso),
        "path, 25 points": lambda: model.path(pq.L1()),
        **{f"select, {by}": partial(model.select, pq.L1(), by) for by in ("lamarche", "bic", "cv")},
        "sweep_weights, 17 points": lambda: model.sweep_weights(lasso),
        "bootstrap, 20 draws": lambda: fit.bootstrap(20),
        "test_shrinkage_bias, 20 draws": lambda: fit.test_shrinkage_bias(reps=20),
        "jackknife": free.jackknife,
        "asymptotic, cluster": pooled.fit().asymptotic,
        "wald_test": lambda: booted.wald_test("x0 = x1"),
        "test_equal_slopes": booted.test_equal_slopes,
        "conf_int, uniform": lambda: booted.conf_int(method="uniform"),
        "predict": lambda: fit.predict(data),
        "resids": lambda: fit.resids,
        "summary": lambda: str(booted.summary()),
        "table, as LaTeX": lambda: pq.table([booted, free]).to_latex(),
        "plot": drawn(partial(booted.plot, "x0")),
        "path.plot_effects": drawn(path.plot_effects),
    }


def every_call(quick: bool) -> Iterator[dict[str, Any]]:
    shapes = [(60, 7)] if quick else [(60, 7), (5000, 12)]
    seconds = {
        f"{n:,} × {T} (s)": {name: fastest(call, 3, 1)[0] for name, call in _calls(n, T).items()}
        for n, T in shapes
    }
    yield from pd.DataFrame(seconds).reset_index(names="call").to_dict("records")
