"""The Monte Carlo runner."""

import os
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from pqr_cvx import arguments, parallel
from pqr_cvx.errors import DataError, PqrWarning
from pqr_cvx.model.penalties import Penalty
from pqr_cvx.results.result import Result
from pqr_cvx.simulate.checkpoint import Checkpoint
from pqr_cvx.simulate.designs import Generator
from pqr_cvx.simulate.koenker import penalized
from pqr_cvx.simulate.simulation import Simulation, versions

Estimator = Callable[[pd.DataFrame], Any]
Records = list[list[Any]]

BATCH = 20  # replications; part of the checkpoint format
VALUES = ["quantile", "truth", "estimate", "std_error", "conf_low", "conf_high"]
COLUMNS = ["rep", "estimator", "error", "term", *VALUES]


def run(
    designs: Generator | Mapping[str, Generator],
    estimators: Mapping[str, Estimator | Penalty],
    reps: int = 400,
    *,
    seed: int = 0,
    n_jobs: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Simulation:
    """Apply every estimator to the same ``reps`` samples of every design.

    An estimator is a function from a frame to a ``Result``, or to a dict of numbers such as
    whether a test rejected. A bare penalty stands for Koenker's PQR with that penalty. Least
    squares is scored on the median's slope, as in his tables. A failure is counted, never redrawn.

    With a ``checkpoint`` folder, finished batches are saved and a killed run resumes. The numbers
    do not depend on ``n_jobs``, on the joblib backend, or on resuming.

    >>> mine = {"Huber": pq.Custom(lambda a: cp.sum(cp.huber(a, 1.0)), lam=0.4)}
    >>> pq.simulate.run(pq.simulate.koenker_designs(), mine, reps=2).table("rmse").shape
    (6, 1)
    """
    reps, seed = arguments.count("reps", reps), arguments.count("seed", seed, 0)
    named = (
        {str(k): d for k, d in designs.items()}
        if isinstance(designs, Mapping)
        else {"design": designs}
    )
    if not named or not all(hasattr(d, "draw") and hasattr(d, "truth") for d in named.values()):
        raise DataError("designs must be a Design, or a dict of them by name.")
    given = estimators.values() if isinstance(estimators, Mapping) else ()
    if not given or not all(callable(e) or isinstance(e, Penalty) for e in given):
        raise DataError(
            "estimators must be a dict of penalties or of functions of a frame, such as "
            '{"Ridge": pq.L2(0.5)}.'
        )
    for kind in (e for e in given if isinstance(e, type) and issubclass(e, Penalty)):
        raise DataError(f"{kind.__name__} is a class. Give it its λ, as in {kind.__name__}(0.5).")
    fits = {str(k): penalized(e) if isinstance(e, Penalty) else e for k, e in estimators.items()}
    settings = {
        "seed": seed,
        "reps": reps,
        "designs": {name: repr(design).partition(" at 0x")[0] for name, design in named.items()},
        "estimators": list(fits),
        "versions": versions(),
    }
    task = partial(_batch, list(named.values()), fits, seed)
    work = [(k, batch) for k in range(len(named)) for batch in parallel.batches(reps, BATCH)]
    store = None if checkpoint is None else Checkpoint(checkpoint, settings)
    done = _resume(store, work, task) if store else {}
    left = [item for item in work if item not in done]
    label = "simulation" if progress else None
    for k, records in enumerate(parallel.run(task, left, n_jobs, label, prefer="processes")):
        done[left[k]] = records
        if store:
            store.save(*left[k], records)

    names = list(named)
    rows = [[names[item[0]], *record] for item in work for record in done[item]]
    frame = pd.DataFrame(rows, columns=["design", *COLUMNS]).astype(dict.fromkeys(VALUES, float))
    failed = frame.error != ""
    failures = frame.loc[failed, ["design", *COLUMNS[:3]]].reset_index(drop=True)
    if len(failures):
        first = failures.iloc[0]
        message = f"{len(failures)} fits failed, the first in {first.estimator}: {first.error}"
        warnings.warn(message, PqrWarning, stacklevel=2)
    return Simulation(
        frame[~failed].drop(columns="error").reset_index(drop=True), failures, settings
    )


def _resume(
    store: Checkpoint, work: list[tuple[int, range]], task: Callable[[tuple[int, range]], Records]
) -> dict[tuple[int, range], Records]:
    """The saved batches, once a replication of each design has been recomputed and found equal."""
    saved = {item: records for item in work if (records := store.load(*item)) is not None}
    for design, batch in dict(reversed(saved)).items():
        old = [record for record in saved[design, batch] if record[0] == batch.start]
        new = task((design, batch[:1]))
        labels = [[(r[1], bool(r[2]), r[3]) for r in records] for records in (old, new)]
        values = [np.array([r[4:] for r in records], float) for records in (old, new)]
        if labels[0] != labels[1] or not np.allclose(values[0], values[1], 1e-7, 0, equal_nan=True):
            raise store.stale("a saved replication no longer recomputes, so an estimator changed")
    return saved


def _batch(
    designs: list[Generator], estimators: dict[str, Estimator], seed: int, item: tuple[int, range]
) -> Records:
    design, records = designs[item[0]], []
    for rep in item[1]:
        data = design.draw(parallel.generator(seed, rep))
        for name, estimator in estimators.items():
            try:  # each gets a copy, so that none can change what the next one sees
                rows = _scored(estimator(data.copy()), design)
                records += [[rep, name, "", *row] for row in rows]
            except Exception as error:
                message = f"{type(error).__name__}: {error}"
                records.append([rep, name, message, "", *[None] * len(VALUES)])
    return records


def _scored(outcome: Any, design: Generator) -> Records:
    if isinstance(outcome, Mapping):
        return [[str(k), None, None, float(v), None, None, None] for k, v in outcome.items()]
    if not isinstance(outcome, Result):
        raise DataError(f"An estimator must return a Result or a dict of numbers, not {outcome!r}.")
    b, terms = outcome.estimate.reported, outcome.sample.panel.terms
    values = np.full((4, b.size), np.nan)
    values[0] = b.ravel()
    if spread := outcome.uncertainty:
        values[1:] = spread.coefficients.std_errors, *spread.coefficients.interval(0.95)
    plain = values.astype(object)
    plain[~np.isfinite(values)] = None  # JSON has no NaN
    by_term, rows = plain.T.reshape(*b.shape, 4), []
    for k, tau in enumerate(getattr(outcome.loss, "quantiles", [0.5])):
        for term, truth in design.truth(float(tau)).items():
            if term in terms:
                rows.append([term, float(tau), float(truth), *by_term[terms.index(term), k]])
    if not rows:
        raise DataError("The fit has none of the terms whose truth the design knows.")
    return rows
