"""Start-up and peak memory, each measured in a process of its own."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial

from pqr_cvx.experiments.benchmark.clock import ONE_THREAD, Timing, fastest

FIRST_FIT = """import pqr_cvx as pq
pq.PanelQR("lwage ~ union + exper", pq.datasets.wagepan(), "nr").fit(pq.L1(0.5))"""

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


def _python(code: str, **environment: str) -> list[float]:
    command, env = [sys.executable, "-c", code], ONE_THREAD | environment
    done = subprocess.run(command, capture_output=True, text=True, check=True, env=env)
    return [float(word) for word in done.stdout.split()]


def rows(quick: bool) -> Iterator[Timing]:
    imports, _ = fastest(partial(_python, "import cvxpy, pandas, formulaic"), 5, 5)
    warm, _ = fastest(partial(_python, FIRST_FIT), 5, 5)
    yield {"work": "Import, load wages and fit, beyond the imports", "seconds": warm - imports}
    if quick or sys.platform == "win32":
        return
    with tempfile.TemporaryDirectory() as empty:
        cold, _ = fastest(partial(_python, FIRST_FIT, NUMBA_CACHE_DIR=empty), 1)
    yield {"work": "The same, the first time after installing", "seconds": cold - imports}
    for work, (data, fit) in AT_SCALE.items():
        seconds, peak = _python(FRAME_TO_RESULT.format(data=data, fit=fit))
        yield {"work": f"Frame to result, {work}", "seconds": seconds, "peak GB": peak}
