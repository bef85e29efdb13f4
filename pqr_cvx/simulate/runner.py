"""The Monte Carlo runner."""

import copy
import os
import warnings
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import pandas as pd

from pqr_cvx import parallel, validation
from pqr_cvx.errors import DataError, PqrWarning
from pqr_cvx.model.penalties import Penalty
from pqr_cvx.simulate import koenker, resume
from pqr_cvx.simulate.checkpoint import Batch, Checkpoint
from pqr_cvx.simulate.designs import DataGenerator
from pqr_cvx.simulate.fingerprint import fingerprint
from pqr_cvx.simulate.resume import Work
from pqr_cvx.simulate.scoring import Outcome, Outcomes, scored
from pqr_cvx.simulate.simulation import Simulation, assembled, versions

Function = Callable[[pd.DataFrame], Any]

BATCH = 20  # replications; part of the checkpoint format


def run(
    designs: DataGenerator | Mapping[str, DataGenerator],
    estimators: Mapping[str, Function | Penalty],
    reps: int = 400,
    *,
    seed: int = 0,
    n_jobs: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Simulation:
    """Apply every estimator to the same ``reps`` samples of every design.

    An estimator is a function from a frame to a ``Result``, a ``Choice``, a dict of numbers such as
    whether a test rejected, or a pair ``(fit, dict)``. A bare penalty stands for Koenker's PQR of y
    on every term in the design's ``truth``. Least squares is scored on the median's slope, as in
    his tables. A failure is counted, never redrawn.

    With a ``checkpoint`` folder, finished batches are saved, a killed run resumes, and failures are
    run again. The numbers do not depend on ``n_jobs``, on the joblib backend, or on resuming.

    >>> mine = {"Huber": pq.Custom(lambda a: cp.sum(cp.huber(a, 1.0)), lam=0.4)}
    >>> pq.simulate.run(pq.simulate.koenker_designs(), mine, reps=2).table("rmse").shape
    (6, 1)
    """
    reps, seed = validation.count("reps", reps), validation.count("seed", seed, 0)
    named, functions = _designs(designs), _estimators(estimators)
    study = _Study(list(named.values()), functions, seed)
    settings = {
        "seed": seed,
        "reps": reps,
        "designs": {name: repr(design).partition(" at 0x")[0] for name, design in named.items()},
        "estimators": list(functions),
        "versions": versions(),
    }
    label = "simulation" if progress else None
    compute = partial(parallel.run, study.perform, n_jobs=n_jobs, label=label, prefer="processes")
    batches = [Batch(k, some) for k in range(len(named)) for some in parallel.batches(reps, BATCH)]
    if checkpoint is None:
        _complete(batches, settings, compute, save=lambda batch: None)
        simulation = assembled(batches, settings)
    else:
        simulation = _resumed(Checkpoint(checkpoint), study, batches, settings, compute)
    if len(simulation.failures):
        count, first = len(simulation.failures), simulation.failures.iloc[0]
        message = f"{count} fits failed, the first in {first.estimator}: {first.error}"
        warnings.warn(message, PqrWarning, stacklevel=2)
    return simulation


def _designs(designs: Any) -> dict[str, DataGenerator]:
    named = validation.by_name(designs) if isinstance(designs, Mapping) else {"design": designs}
    if not named or not all(hasattr(d, "draw") and hasattr(d, "truth") for d in named.values()):
        raise DataError("designs must be a Design, or a dict of them by name.")
    if classes := [design for design in named.values() if isinstance(design, type)]:
        raise DataError(f"Write {classes[0].__name__}(), with the brackets, to make a design.")
    return named


def _estimators(estimators: Any) -> dict[str, Function]:
    named = validation.by_name(estimators) if isinstance(estimators, Mapping) else {}
    if not named or not all(callable(e) or isinstance(e, Penalty) for e in named.values()):
        raise DataError(
            "estimators must be a dict of penalties or of functions of a frame, such as "
            '{"Ridge": pq.L2(0.5)}.'
        )
    for kind in named.values():
        if isinstance(kind, type) and issubclass(kind, Penalty):
            name = kind.__name__
            raise DataError(f"{name} is a class. Give it its λ, as in {name}(0.5).")
    return {k: koenker.penalized(e) if isinstance(e, Penalty) else e for k, e in named.items()}


@dataclass(frozen=True)
class _Study:
    """All that a worker needs."""

    designs: list[DataGenerator]
    estimators: dict[str, Function]
    seed: int

    def draw(self, design: int, rep: int) -> pd.DataFrame:
        return self.designs[design].draw(parallel.generator(self.seed, rep))

    def perform(self, work: Work) -> Outcomes:
        design, outcomes = self.designs[work.design], {}
        for rep in sorted({rep for rep, _ in work.cells}):
            data = self.draw(work.design, rep)
            for name, estimator in self.estimators.items():
                if (rep, name) in work.cells:
                    outcomes[rep, name] = _attempt(estimator, data, design)
        return outcomes

    def code(self) -> list[dict[str, str]]:
        """A fingerprint for each design and estimator."""
        own = {name: fingerprint(estimator) for name, estimator in self.estimators.items()}
        return [
            {name: f"{design}-{code}" for name, code in own.items()}
            for design in map(fingerprint, self.designs)
        ]


def _attempt(estimator: Function, data: pd.DataFrame, design: DataGenerator) -> Outcome:
    try:
        with parallel.interruptible(), warnings.catch_warnings():
            # A study scores how often that happens, in place of a warning for each replication.
            warnings.filterwarnings("ignore", "The choice is at the edge", PqrWarning)
            if isinstance(estimator, koenker.Regression):
                estimator = estimator.on(list(design.truth(0.5)))
            # Each gets a copy, so that none can change what the next one sees.
            return scored(estimator(copy.deepcopy(data)), design, list(data.columns))
    except Exception as error:
        return Outcome([], {}, f"{type(error).__name__}: {error}")


def _complete(
    batches: list[Batch], settings: dict[str, Any], compute: Any, save: Callable[[Batch], None]
) -> None:
    """Compute whatever each batch lacks, or holds as a failure."""
    unfinished, work = [], []
    for batch in batches:
        reps = range(batch.reps.start, min(batch.reps.start + BATCH, settings["reps"]))
        sound = {cell for cell, outcome in batch.outcomes.items() if not outcome.error}
        cells = [cell for cell in product(reps, settings["estimators"]) if cell not in sound]
        if cells:
            batch.reps = max(batch.reps, reps, key=len)
            unfinished.append(batch)
            work.append(Work(batch.design, cells))
    with closing(compute(work)) as computed:
        for batch, outcomes in zip(unfinished, computed, strict=True):
            batch.outcomes |= outcomes
            save(batch)


def _resumed(
    store: Checkpoint, study: _Study, wanted: list[Batch], settings: dict[str, Any], compute: Any
) -> Simulation:
    """The study, from the saved batches as far as they go. New ones are saved as they finish."""
    code, batches = study.code(), wanted
    if store.settings:
        resume.require_same_study(store, settings)
        saved = store.batches()
        batches = [saved.get((new.design, new.reps.start), new) for new in wanted]
        old = [batch for batch in batches if batch.outcomes]
        finished = len(old) == len(wanted) and all(
            len(have.reps) >= len(want.reps) for have, want in zip(old, wanted, strict=True)
        )
        resume.require_no_twins(store, old, study.draw)
        agrees = resume.Audit(store, settings["versions"], code, compute).passes(old, finished)
        if finished and (store.version == 1 or not agrees):
            return assembled(batches, store.settings | {"reps": settings["reps"]})

    def save(batch: Batch) -> None:
        batch.code = code[batch.design]
        store.save(batch)

    store.begin(settings, code)
    for batch in batches:
        if batch.code and batch.code != code[batch.design]:  # edited, and found to be the same
            save(batch)
    _complete(batches, settings, compute, save)
    return assembled(batches, settings)
