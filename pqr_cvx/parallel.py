"""The one way that work is spread: joblib, with the user's own backend if they chose one."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, TypeVar

import numpy as np
from joblib import Parallel, delayed
from threadpoolctl import ThreadpoolController
from tqdm import tqdm

T = TypeVar("T")


def generator(seed: int, replication: int) -> np.random.Generator:
    """A replication's random numbers, which do not depend on who runs it or when."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(replication,)))


def batches(count: int, size: int) -> list[range]:
    return [range(start, min(start + size, count)) for start in range(0, count, size)]


def run(
    task: Callable[[Any], T],
    items: Sequence[Any],
    n_jobs: int | None,
    label: str | None,
    prefer: str = "threads",
) -> Iterator[T]:
    """``task(item)`` for each item, in order, under a progress bar if there is a label.

    Threads suit the structured solver, which releases the interpreter, and start at once.
    """
    pool = Parallel(n_jobs=n_jobs, prefer=prefer, return_as="generator")
    with _blas().limit(limits=1):
        done = pool(delayed(_on_one_thread)(task, item) for item in items)
        yield from tqdm(done, label, len(items), leave=False, delay=2) if label else done


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController()


def _on_one_thread(task: Callable[[Any], T], item: Any) -> T:
    with _blas().limit(limits=1):
        return task(item)
