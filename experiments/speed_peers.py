"""The other side of each comparison: R's quantreg, and cvxpy written by hand."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import cvxpy as cp
import numpy as np
from scipy import sparse

import pqr_cvx as pq

ONE_THREAD = os.environ | {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
QUARTILES: dict[str, Any] = {"quantiles": [0.25, 0.5, 0.75], "quantile_weights": [0.25, 0.5, 0.25]}


@cache
def has_quantreg() -> bool:
    command = ["Rscript", "-e", "library(quantreg)"]
    return (
        bool(shutil.which("Rscript"))
        and not subprocess.run(command, capture_output=True).returncode
    )


def quantreg(
    panels: Sequence[pq.Panel], lams: Sequence[float], repeats: int
) -> tuple[float, list[float]]:
    """The total seconds of the solves alone, and the objectives, for every panel at every λ.

    A λ of NaN asks for the pooled median.
    """
    with tempfile.TemporaryDirectory() as folder:

        def write(name: str, matrix: np.ndarray) -> None:
            np.r_[matrix.shape, matrix.ravel(order="F")].astype(float).tofile(Path(folder, name))

        for k, panel in enumerate(panels):
            write(str(k), np.column_stack([panel.entity + 1, panel.y, panel.X]))
        write("problems", np.array([(k, x, repeats) for k in range(len(panels)) for x in lams]))
        command = ["Rscript", str(Path(__file__).with_name("speed_quantreg.R")), folder]
        done = subprocess.run(command, capture_output=True, text=True, env=ONE_THREAD)
    if done.returncode:
        raise pq.PqrError(f"quantreg failed: {done.stderr}")
    seconds, objectives = np.loadtxt(done.stdout.splitlines(), ndmin=2).T
    return float(seconds.sum()), objectives.tolist()


def by_hand(panel: pq.Panel, penalty: Callable[[Any], Any], solver: str, form: str) -> float:
    """Build and solve the quartile problem as a practised cvxpy user would."""
    X, N = sparse.csr_array(panel.X), len(panel.y)
    owner = sparse.csr_array((np.ones(N), (np.arange(N), panel.entity)))
    alpha, loss, constraints = cp.Variable(panel.n_entities), 0, []
    for tau, w in zip(*QUARTILES.values(), strict=True):
        r = panel.y - owner @ alpha - X @ cp.Variable(X.shape[1])
        if form == "pos":
            loss += w * cp.sum(cp.pos(r) + (tau - 1) * r)
        else:
            above, below = cp.Variable(N, nonneg=True), cp.Variable(N, nonneg=True)
            loss += w * cp.sum(tau * above + (1 - tau) * below)
            constraints.append(above - below == r)
    options = {"highs_options": {"solver": "ipx"}} if solver == "HIGHS" else {"max_threads": 1}
    return cp.Problem(cp.Minimize(loss + penalty(alpha)), constraints).solve(solver, **options)


def all_pairs(alpha: Any) -> Any:
    i, j = np.triu_indices(alpha.size, 1)
    eye = sparse.eye_array(alpha.size, format="csr")
    return cp.norm1((eye[i] - eye[j]) @ alpha) / alpha.size
