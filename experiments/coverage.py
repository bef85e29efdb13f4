"""Coverage of intervals, size and power of tests, and the RMSE of each rule for λ."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

import pqr_cvx as pq
from pqr_cvx.experiments.study import Study
from pqr_cvx.simulate import Design

QUARTILES = [0.25, 0.5, 0.75]
FIXED_LAMS = [0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.65, 0.8, 1, 1.5]


def run(study: Study) -> None:
    reps, draws = study.replications(500, 10), 19 if study.quick else 99
    intervals, formulas = bootstrap_coverage(study, reps, draws), formula_coverage(study, reps)
    tests, rules = size_and_power(study, reps, draws), rules_for_lambda(study, reps)
    tables = {"intervals": intervals, "formulas": formulas, "tests": tests, "rules": rules}
    for name, frame in tables.items():
        study.save_table(name, frame, pq.Table.from_frame(frame, 3))
    blocks: list[str | pd.DataFrame] = [
        f"{reps} replications, n = 100, and {draws} draws in each bootstrap. `se/sd` is the mean "
        "standard error over the true spread, and `bias/sd` says whether an estimator is centred.",
        "## The default bootstrap\n\ny = α + z + (1 + 0.5x)u, with x ~ χ²₃ and the rest Gaussian.",
        intervals,
        "## Formulas\n\nThe Gaussian location design, at the median.",
        formulas,
        "## Tests at the 5% level, and other intervals at 95%\n\nT = 5.",
        tests,
        "## Rules for λ\n\nKoenker's Gaussian design (n = 50, T = 5), and the median's slope.",
        rules,
    ]
    study.save_report("Do the intervals cover?", blocks, digits=3)


def _model(formula: str, data: pd.DataFrame) -> pq.PanelQR:
    return pq.PanelQR(formula, data, "id", "t", quantiles=QUARTILES, quantile_weights=[1, 2, 1])


def _seed(data: pd.DataFrame) -> int:
    """A seed from the sample, so that replications do not all share one set of draws."""
    return int(abs(data.y.iloc[0]) * 1e9)


def _scored(simulation: pq.simulate.Simulation) -> pd.DataFrame:
    s = simulation.summary()
    s["bias/sd"], s["se/sd"] = s.bias / s.sd, s.mean_std_error / s.sd
    keys = ["estimator", "design", "term", "quantile"]
    s = s[[*keys, "bias", "bias/sd", "se/sd", "coverage", "coverage_se", "failures"]]
    return s.sort_values("estimator", kind="stable")


def bootstrap_coverage(study: Study, reps: int, draws: int) -> pd.DataFrame:
    def booted(fit: Any) -> Any:
        return lambda d: fit(d).bootstrap(draws, seed=_seed(d), n_jobs=1, progress=False)

    designs = {
        f"T = {T}, serial {serial}": Design(
            100, T, "scale", serial=serial, gamma=0.5, invariant=True
        )
        for T in (5, 20)
        for serial in (0, 0.6)
    }
    estimators = {
        "Fixed effects": booted(lambda d: _model("y ~ x", d).fit()),
        "L1(0.5)": booted(lambda d: _model("y ~ x + z", d).fit(pq.L1(0.5))),
        "Canay": booted(lambda d: pq.Canay("y ~ x", d, "id", "t", quantiles=QUARTILES).fit()),
    }
    corrected = {"Jackknifed fixed effects": booted(lambda d: _model("y ~ x", d).fit().jackknife())}
    short = {name: design for name, design in designs.items() if design.T == 5}
    parts = [("intervals", designs, estimators), ("jackknife", short, corrected)]
    return pd.concat([_scored(study.simulate(*part, reps)) for part in parts])


def formula_coverage(study: Study, reps: int) -> pd.DataFrame:
    def pooled(kind: str, data: pd.DataFrame) -> pq.Result:
        return pq.QuantReg("y ~ x", data, "id").fit().asymptotic(kind)

    designs = {f"T = {T}": Design(100, T) for T in (5, 20, 50)}
    estimators = {
        "Fixed effects": lambda d: pq.PanelQR("y ~ x", d, "id").fit().asymptotic(independent=True),
        "Pooled, cluster": partial(pooled, "cluster"),
    }
    independent = {f"Pooled, {kind}": partial(pooled, kind) for kind in ("iid", "nid", "kernel")}
    parts = [
        ("formulas", designs, estimators),
        ("cross-section", {"n = 500, T = 1": Design(500, 1)}, independent),
    ]
    return pd.concat([_scored(study.simulate(*part, reps)) for part in parts])


def _verdicts(draws: int, data: pd.DataFrame) -> dict[str, bool]:
    options: dict[str, Any] = {"seed": _seed(data), "n_jobs": 1}
    model = _model("y ~ x", data.assign(region=data.id // 4))
    fit = model.fit(pq.L1(0.5)).bootstrap(draws, progress=False, **options)
    clustered = fit.bootstrap(draws, cluster="region", **options)

    def covers(fit: pq.Result, method: str, quantiles: list[float]) -> bool:
        band = fit.conf_int(method=method).loc["x"].loc[quantiles]
        return bool(((band.lower <= 0) & (band.upper >= 0)).all())

    return {
        "Wald": fit.wald_test("x = 0").pvalue < 0.05,
        "Wald, slope off by 0.15": fit.wald_test("x = 0.15").pvalue < 0.05,
        "Equal slopes": fit.test_equal_slopes().pvalue < 0.05,
        "Shrinkage bias": fit.test_shrinkage_bias(reps=draws, **options).pvalue < 0.05,
        "Percentile interval": covers(fit, "percentile", [0.5]),
        "Uniform band": covers(fit, "uniform", QUARTILES),
        "Interval from 25 clusters": covers(clustered, "normal", [0.5]),
    }


def size_and_power(study: Study, reps: int, draws: int) -> pd.DataFrame:
    designs = {
        "location": Design(100, 5),
        "location, serial 0.6": Design(100, 5, serial=0.6),
        "scale 1 + 0.5x": Design(100, 5, "scale", gamma=0.5),
        "correlated effects, ρ = 1": Design(100, 5, rho=1),
    }
    s = study.simulate("tests", designs, {"L1": partial(_verdicts, draws)}, reps).summary()
    null, interval = s.design.str.startswith("location"), s.term.str.contains("nterval|band")
    power = (null & s.term.str.contains("off by")) | (
        (s.design.str.startswith("scale") & (s.term == "Equal slopes"))
        | (s.design.str.startswith("correlated") & (s.term == "Shrinkage bias"))
    )
    s["measure"] = np.select([power, null & interval, null], ["power", "coverage", "size"], "")
    s = s[s.measure != ""].sort_values(["measure", "term"], kind="stable")
    columns = {"measure": "measure", "term": "test", "design": "design", "mean": "rate"}
    return s[[*columns, "mean_se", "failures"]].rename(columns=columns | {"mean_se": "rate_se"})


def _chosen(by: str, data: pd.DataFrame) -> dict[str, float]:
    choice = _model("y ~ x", data).select(pq.L1(), by=by, seed=_seed(data), n_jobs=1)
    return {"slope": choice.fit.params.loc["x", 0.5], "lam": choice.lam}


def _fixed(lam: float, data: pd.DataFrame) -> dict[str, float]:
    return {"slope": _model("y ~ x", data).fit(pq.L1(lam)).params.loc["x", 0.5], "lam": lam}


def rules_for_lambda(study: Study, reps: int) -> pd.DataFrame:
    fixed = {f"λ = {lam}": partial(_fixed, lam) for lam in FIXED_LAMS}
    rules = {by: partial(_chosen, by) for by in ("lamarche", "cv", "bic")}
    draws = study.simulate("rules", Design(), fixed | rules, 4 * reps).draws
    wide = draws.pivot(index="rep", columns=["term", "estimator"], values="estimate")
    rmse = np.sqrt((wide["slope"] ** 2).mean())  # the true slope is zero
    table = pd.DataFrame({"median λ": wide["lam"].median(), "rmse": rmse})
    table["rmse / best fixed"] = rmse / rmse[list(fixed)].min()
    table["replications"] = wide["slope"].count()
    return table.rename_axis("rule").reset_index()
