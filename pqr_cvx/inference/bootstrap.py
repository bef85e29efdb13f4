"""The bootstrap by individual. One drawn twice gets two effects, and two shares of the penalty."""

import warnings
from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd

from pqr_cvx import arguments, parallel
from pqr_cvx.arrays import Array, ranges, typical_size
from pqr_cvx.data.panel import Panel
from pqr_cvx.errors import InferenceError, PenaltyError, PqrWarning, SolverError
from pqr_cvx.inference.uncertainty import Uncertainty
from pqr_cvx.model.program import Program

# From a panel to an array whose first axis is the terms.
Statistic = Callable[[Panel], Array]


def bootstrap(
    statistic: Statistic,
    panel: Panel,
    reps: int,
    seed: int,
    n_jobs: int | None,
    cluster: str | None = None,
    progress: bool = True,
    prefer: str = "threads",
) -> Uncertainty:
    """Recompute the statistic on ``reps`` resamples of the individuals, or of their clusters."""
    reps, seed = arguments.count("reps", reps, 2), arguments.count("seed", seed, 0)
    # Listing individuals by their data, not their labels, makes the draws ignore the ids' type.
    members = np.argsort(panel.y[panel.starts[:-1]], kind="stable")
    sizes = np.ones(len(members), np.int64)
    if cluster is not None:
        codes = pd.factorize(panel.per_entity(cluster)[members])[0]
        members, sizes = members[np.argsort(codes, kind="stable")], np.bincount(codes)
    if len(sizes) < 2:
        raise InferenceError("The bootstrap needs at least two individuals or clusters to draw.")
    task = partial(_draws, statistic, panel, members, sizes, seed)
    work = parallel.batches(reps, int(np.clip(min(20_000 // len(panel.y), reps // 8), 1, 50)))
    done = parallel.run(task, work, n_jobs, "bootstrap" if progress else None, prefer)
    outcomes = [outcome for batch in done for outcome in batch]
    errors = [outcome for outcome in outcomes if isinstance(outcome, str)]
    if errors:
        message = f"{len(errors)} of {reps} bootstrap draws failed. The first said: {errors[0]}"
        if len(errors) > min(reps / 2, reps - 2):
            raise InferenceError(message)
        warnings.warn(message, PqrWarning, stacklevel=3)
    draws = np.array([outcome for outcome in outcomes if not isinstance(outcome, str)])
    unit = f"{len(sizes):,} clusters of {cluster}" if cluster else "individual"
    description = f"bootstrap by {unit}, {reps:,} draws ({len(errors)} failed), seed {seed}"
    df = len(sizes) - 1 if cluster else np.inf
    return Uncertainty(description, draws=draws, failed=len(errors), df=df)


def _draws(
    statistic: Statistic, panel: Panel, members: Array, sizes: Array, seed: int, numbers: range
) -> list[Array | str]:
    starts, outcomes = np.cumsum(sizes) - sizes, list[Array | str]()
    for number in numbers:
        drawn = parallel.generator(seed, number).integers(len(sizes), size=len(sizes))
        drawn = drawn if len(sizes) == len(members) else ranges(starts[drawn], sizes[drawn])
        try:
            outcomes.append(statistic(panel.take(members[drawn])).ravel())
        except SolverError as error:  # a worker's warnings are lost, so failures travel as data
            outcomes.append(str(error))
    return outcomes


def require_resamplable(program: Program) -> None:
    """Refuse a penalty or constraint that ties data to positions, not to individuals.

    Shuffling the individuals together with their effects must change no value.
    """
    if not program.active and not program.constraints:
        return
    panel, rng = program.panel, np.random.default_rng(0)
    order = rng.permutation(panel.n_entities)
    shuffled, size = program.on(panel.take(order)), typical_size(panel.y - panel.y.mean())
    for scale in (size, 1e3 * size):
        values = {name: scale * rng.normal(size=at) for name, at in program.layout.shapes.items()}
        moved = {name: v[order] if name == "effects" else v for name, v in values.items()}
        for part in program.active:
            if not np.isclose(program.evaluate(part, values), shuffled.evaluate(part, moved), 1e-9, 0):
                culprit = repr(part)
                raise PenaltyError(
                    f"{culprit} changes when individuals are reordered, so it holds per-individual "
                    "data that cannot follow a resample. Read that data from the panel (v.panel in "
                    "a constraint):\n\n"
                    "    class Mine(pq.Penalty):\n"
                    "        def expression(self, effects, panel):\n"
                    '            return cp.norm1(cp.multiply(panel.per_entity("column"), effects))'
                )
