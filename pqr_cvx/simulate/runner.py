"""The Monte Carlo runner: every estimator on the same samples, in batches that can be saved."""

import copy
import os
import warnings
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import pandas as pd

from pqr_cvx import parallel, validation
from pqr_cvx.errors import DataError, PqrWarning
from pqr_cvx.model.penalties import Penalty
from pqr_cvx.simulate import koenker
from pqr_cvx.simulate.checkpoint import (
    BATCH_SIZE,
    Batch,
    Cell,
    Checkpoint,
    Records,
    assemble,
    versions,
)
from pqr_cvx.simulate.designs import DataGenerator
from pqr_cvx.simulate.fingerprint import fingerprint
from pqr_cvx.simulate.resume_check import Replay, Task
from pqr_cvx.simulate.scores import Record, Simulation, score

Function = Callable[[pd.DataFrame], Any]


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

    Parameters
    ----------
    designs : Design, or a dict of them by name
        Any object with ``draw(seed)`` and ``truth(quantile)`` is a design.
    estimators : dict
        By name, a function from a frame to a ``Result``, a ``Choice``, a dict of numbers such as
        whether a test rejected, or a pair ``(fit, dict)``. A bare penalty stands for Koenker's PQR
        of y on every term in the design's ``truth``.
    reps : int
        The number of replications of each design.
    seed : int
        With a replication's number, it sets that replication's random numbers.
    n_jobs : int, optional
        The number of workers, or -1 for every core.
    checkpoint : path, optional
        A folder in which finished batches are saved. A killed run resumes from it, and failures
        are run again.
    progress : bool
        Whether a long run shows a progress bar.

    Notes
    -----
    Least squares is scored on the median's slope, as in Koenker's tables. A failure is counted,
    never redrawn. The numbers do not depend on ``n_jobs``, on the joblib backend, or on resuming.

    Examples
    --------
    >>> mine = {"Huber": pq.Custom(lambda a: cp.sum(cp.huber(a, 1.0)), lam=0.4)}
    >>> pq.simulate.run(pq.simulate.koenker_designs(), mine, reps=2).table("rmse").shape
    (6, 1)
    """
    experiment = Experiment(
        designs=_named_designs(designs),
        estimators=_named_estimators(estimators),
        reps=validation.count("reps", reps),
        seed=validation.count("seed", seed, 0),
        n_jobs=n_jobs,
        progress=progress,
    )
    if checkpoint is None:
        batches = experiment.empty_batches()
        experiment.complete(batches)
        simulation = assemble(batches, experiment.settings)
    else:
        simulation = _resume(Checkpoint(checkpoint), experiment)
    if len(simulation.failures):
        count, first = len(simulation.failures), simulation.failures.iloc[0]
        message = f"{count} fits failed, the first in {first.estimator}: {first.error}"
        warnings.warn(message, PqrWarning, stacklevel=2)
    return simulation


def _named_designs(designs: Any) -> dict[str, DataGenerator]:
    named = validation.by_name(designs) if isinstance(designs, Mapping) else {"design": designs}
    if not named or not all(hasattr(d, "draw") and hasattr(d, "truth") for d in named.values()):
        raise DataError("designs must be a Design, or a dict of them by name.")
    if classes := [design for design in named.values() if isinstance(design, type)]:
        raise DataError(f"Write {classes[0].__name__}(), with the brackets, to make a design.")
    return named


def _named_estimators(estimators: Any) -> dict[str, Function]:
    named = validation.by_name(estimators) if isinstance(estimators, Mapping) else {}
    if not named or not all(callable(e) or isinstance(e, Penalty) for e in named.values()):
        raise DataError(
            "estimators must be a dict of penalties or of functions of a frame, such as "
            '{"Ridge": pq.L2(0.5)}.'
        )
    for estimator in named.values():
        if isinstance(estimator, type) and issubclass(estimator, Penalty):
            name = estimator.__name__
            raise DataError(f"{name} is a class. Give it its λ, as in {name}(0.5).")
    return {k: koenker.penalized(e) if isinstance(e, Penalty) else e for k, e in named.items()}


@dataclass(frozen=True)
class Experiment:
    """The validated arguments of ``run``. It draws the samples and applies the estimators."""

    designs: dict[str, DataGenerator]
    estimators: dict[str, Function]
    reps: int
    seed: int
    n_jobs: int | None
    progress: bool

    @property
    def settings(self) -> dict[str, Any]:
        # A default repr ends in a memory address, which differs from run to run.
        designs = {name: repr(d).partition(" at 0x")[0] for name, d in self.designs.items()}
        return {
            "seed": self.seed,
            "reps": self.reps,
            "designs": designs,
            "estimators": list(self.estimators),
            "versions": versions(),
        }

    def fingerprints(self) -> list[dict[str, str]]:
        """One for each design and estimator."""
        estimators = {name: fingerprint(estimator) for name, estimator in self.estimators.items()}
        return [
            {name: f"{design}-{estimator}" for name, estimator in estimators.items()}
            for design in map(fingerprint, self.designs.values())
        ]

    def empty_batches(self) -> list[Batch]:
        ranges = parallel.batches(self.reps, BATCH_SIZE)
        return [Batch(design, reps) for design in range(len(self.designs)) for reps in ranges]

    def complete(
        self, batches: list[Batch], save: Callable[[Batch], None] = lambda batch: None
    ) -> None:
        """Compute the cells that each batch lacks or holds as failures, and ``save`` it."""
        tasks = []
        for batch in batches:
            reps = range(batch.reps.start, min(batch.reps.start + BATCH_SIZE, self.reps))
            batch.reps = max(batch.reps, reps, key=len)  # an earlier run may have asked for more
            done = {cell for cell, record in batch.records.items() if not record.error}
            tasks.append((batch, [c for c in product(reps, self.estimators) if c not in done]))
        with closing(self.compute(tasks)) as computed:
            for batch, records in computed:
                if batch.records | records != batch.records:  # a repeated failure changes nothing
                    batch.records |= records
                    save(batch)

    def compute(self, tasks: list[Task]) -> Generator[tuple[Batch, Records], None, None]:
        """The records of each task that has cells, in order. Closing it stops the workers."""
        tasks = [(batch, cells) for batch, cells in tasks if cells]
        items = [(batch.design, cells) for batch, cells in tasks]
        label = "simulation" if self.progress else None
        results = parallel.run(self._records, items, self.n_jobs, label, prefer="processes")
        with closing(results):
            yield from zip((batch for batch, _ in tasks), results, strict=True)

    def draw(self, design: int, rep: int) -> pd.DataFrame:
        return list(self.designs.values())[design].draw(parallel.generator(self.seed, rep))

    def _records(self, item: tuple[int, list[Cell]]) -> Records:
        """A worker's job: these cells of one design, with each sample drawn once."""
        position, cells = item
        design, records = list(self.designs.values())[position], {}
        for rep in sorted({rep for rep, _ in cells}):
            data = self.draw(position, rep)
            built: koenker.Models = {}
            for name, estimator in self.estimators.items():
                if (rep, name) in cells:
                    records[rep, name] = _attempt(estimator, data, design, built)
        return records


def _attempt(
    estimator: Function, data: pd.DataFrame, design: DataGenerator, built: koenker.Models
) -> Record:
    """One estimator on one sample. An exception is recorded as a failure, but Ctrl-C is not."""
    try:
        with parallel.interruptible(), warnings.catch_warnings():
            # The score "at_edge" counts these, in place of a warning for each replication.
            warnings.filterwarnings("ignore", "The choice is at the edge", PqrWarning)
            if isinstance(estimator, koenker.Regression):
                returned = replace(estimator, names=tuple(design.truth(0.5)))(data, built)
            else:  # it gets a copy, so that it cannot change what the next one sees
                returned = estimator(copy.deepcopy(data))
            return score(returned, design, list(data.columns))
    except Exception as error:
        return Record([], {}, f"{type(error).__name__}: {error}")


def _resume(checkpoint: Checkpoint, experiment: Experiment) -> Simulation:
    """Resume the study from its saved batches, if any, and save each new one as it finishes."""
    settings, fingerprints = experiment.settings, experiment.fingerprints()
    batches = planned = experiment.empty_batches()
    if checkpoint.settings:
        replay = Replay(checkpoint, fingerprints, experiment.draw, experiment.compute)
        replay.require_same_settings(settings)
        saved = checkpoint.batches()
        batches = [saved.get((batch.design, batch.reps.start), batch) for batch in planned]
        finished = all(
            batch.records and batch.reps.stop >= plan.reps.stop
            for batch, plan in zip(batches, planned, strict=True)
        )
        reproduced = replay.reproduces([batch for batch in batches if batch.records], finished)
        if finished and (checkpoint.format == 1 or not reproduced):  # its files stay as they are
            return assemble(batches, checkpoint.settings | {"reps": experiment.reps})

    def save(batch: Batch) -> None:
        batch.fingerprints = fingerprints[batch.design]
        checkpoint.save(batch)

    checkpoint.save_settings(settings, fingerprints)
    for batch in batches:
        if batch.fingerprints and batch.fingerprints != fingerprints[batch.design]:
            save(batch)  # with the new fingerprints, so that the next run skips the full replay
    experiment.complete(batches, save)
    return assemble(batches, settings)
