"""Start-up and peak memory, each measured in a process of its own."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial

from pqr_cvx.experiments.benchmark.clock import ONE_THREAD, Timing, fastest

FIRST_FIT = """import pqr_cvx as pq
pq.PanelQR("lwage ~ union + exper", pq.datasets.wagepan(), "nr").fit(pq.L1(0.5))"""

COMPILE = "import pqr_cvx as pq; pq.compile_solver()"

# Prints the seconds that each of five jobs spends compiling, or loading what is compiled.
PAUSES = """import timeit, cvxpy as cp, numpy as np, pqr_cvx as pq
from pqr_cvx.experiments.benchmark import inputs
engel, taus = ("foodexp ~ income", pq.datasets.engel()), np.arange(1, 100) / 100
for job in [
    lambda: inputs.wage_model().fit(inputs.LASSO),
    lambda: pq.QuantReg(*engel).fit().bootstrap(9, progress=False),
    lambda: inputs.wage_model().fit(pq.Custom(cp.norm2)),
    lambda: inputs.panel_model(2000, 10, 10).fit(inputs.LASSO),
    lambda: pq.QuantReg(*engel, quantiles=taus).fit(),
]:
    first, second = timeit.repeat(job, number=1, repeat=2)
    print(first - second)"""

REPRODUCE = """import contextlib, sys
from pqr_cvx.experiments.cli import main
with contextlib.redirect_stdout(sys.stderr):
    sys.exit(main(["reproduce", "--out", {folder!r}]))"""

FRAME_TO_RESULT = """import resource, sys, pqr_cvx as pq
from pqr_cvx.experiments.benchmark import clock, inputs
formula, data = inputs.{data}
seconds, _ = clock.fastest(lambda: {fit}.objective, 3, 5)  # no fit outlives its timing
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
print(seconds, peak / (1e9 if sys.platform == "darwin" else 1e9 / 1024))"""

QUARTILE_FIT = 'pq.PanelQR(formula, data, "id", "t", **inputs.QUARTILES).fit(inputs.LASSO)'
FIRM_FIT = 'pq.PanelQR(formula + "{}", data, "id", "t").fit(inputs.LASSO{})'
AT_SCALE = {
    "10,000 × 10, the quartiles": ("synthetic(10_000, 10, 10)", QUARTILE_FIT),
    "100,000 × 10, the quartiles": ("synthetic(100_000, 10, 10)", QUARTILE_FIT),
    "50,000 workers, 3,000 firms under a ridge": (
        "matched(50_000, 3000)",
        FIRM_FIT.format("| firm", ' + pq.L2(on="firm")'),
    ),
    "50,000 workers, 9,000 firms, | firm": ("matched(50_000, 9000)", FIRM_FIT.format("| firm", "")),
    "50,000 workers, 9,000 firms, C(firm)": (
        "matched(50_000, 9000)",
        FIRM_FIT.format("+ C(firm)", ""),
    ),
}


def python(code: str, **environment: str) -> list[float]:
    command, env = [sys.executable, "-c", code], ONE_THREAD | environment
    done = subprocess.run(command, capture_output=True, text=True, check=True, env=env)
    return [float(word) for word in done.stdout.split()]


def starting(quick: bool) -> Iterator[Timing]:
    imports, _ = fastest(partial(python, "import cvxpy, pandas, formulaic"), 5, 5)
    warm, _ = fastest(partial(python, FIRST_FIT), 5, 5)
    seconds = {
        "Import cvxpy, pandas and formulaic": imports,
        "Then import pqr_cvx, load the wages and fit": warm - imports,
    }
    if not quick:
        with tempfile.TemporaryDirectory() as empty:
            first, second, *later = python(PAUSES, NUMBA_CACHE_DIR=empty)
        seconds["Compiling, at the first fit after installing"] = first
        seconds["Compiling, at the first bootstrap of a small model"] = second
        seconds["The longest later pause: cones, a large panel, 99 quantiles"] = max(*later, 0)
        with tempfile.TemporaryDirectory() as empty:
            seconds["pqr-cvx compile"], _ = fastest(
                partial(python, COMPILE, NUMBA_CACHE_DIR=empty), 1
            )
        with tempfile.TemporaryDirectory() as folder:
            reproduce = partial(python, REPRODUCE.format(folder=folder))
            seconds["pqr-cvx reproduce, on every core"], _ = fastest(reproduce, 1)
    for work, time in seconds.items():
        yield {"work": work, "time (s)": time}


def at_scale(quick: bool) -> Iterator[Timing]:
    if quick or sys.platform == "win32":
        return
    for work, (data, fit) in AT_SCALE.items():
        seconds, peak = python(FRAME_TO_RESULT.format(data=data, fit=fit))
        yield {"work": work, "time (s)": seconds, "peak GB": peak}
