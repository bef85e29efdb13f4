"""Parallel work through joblib, under the user's own settings if any, and stopping it on Ctrl-C."""

import signal
import threading
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from numbers import Integral
from typing import Any, TypeVar

import cloudpickle
import numpy as np
from threadpoolctl import ThreadpoolController

from pqr_cvx.errors import DataError

T = TypeVar("T")
ITEMS_PER_ROUND = 4  # for each worker. More leave workers less idle, and report progress later


def generator(seed: int, replication: int) -> np.random.Generator:
    """A replication's random numbers, which do not depend on who runs it or when."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(replication,)))


def batches(count: int, size: int) -> list[range]:
    return [range(start, min(start + size, count)) for start in range(0, count, size)]


@dataclass
class _Job:
    """One call of ``run``. Threads cannot be killed, so they check here whether to stop."""

    outer: "_Job | None" = None
    is_cancelled: bool = False
    is_remote: bool = False  # whether this is a copy in another process

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled copy is remote, and so has to limit its own process's BLAS threads."""
        return _Job, (None, False, True)

    @property
    def should_stop(self) -> bool:
        return self.is_cancelled or (self.outer is not None and self.outer.should_stop)


_current_job: ContextVar[_Job | None] = ContextVar("job", default=None)
_interrupts: ContextVar[list[int] | None] = ContextVar("interrupts", default=None)


def run(
    task: Callable[[Any], T],
    items: Sequence[Any],
    n_jobs: int | None,
    label: str | None,
    prefer: str = "threads",
) -> Generator[T, None, None]:
    """``task(item)`` for each item, in order, under a progress bar if there is a label.

    Threads suit the structured solver, which releases the interpreter's lock, and start at once.
    """
    import joblib  # these two are slow to load, and a single fit needs neither
    from tqdm import tqdm

    if n_jobs is not None and (not isinstance(n_jobs, Integral) or n_jobs == 0):
        raise DataError(f"n_jobs is a number of workers, or -1 for every core, not {n_jobs!r}.")
    if n_jobs is None:  # joblib forgets a configured n_jobs when threads are preferred
        n_jobs = joblib.Parallel().n_jobs
    job = _Job(outer=_current_job.get())
    calls = [partial(_perform, job, task, item) for item in items]
    with _blas().limit(limits=1):
        done = _results(calls, n_jobs, prefer)
        try:
            # Any value for disable= would override the user's TQDM_DISABLE.
            hidden: dict[str, Any] = {} if label else {"disable": True}
            with tqdm(desc=label, total=len(items), leave=False, delay=2, **hidden) as bar:
                for result in done:
                    yield result
                    bar.update()
        except BaseException:
            job.is_cancelled = True
            with warnings.catch_warnings(action="ignore"):  # joblib's, on the cancelled tasks
                done.close()
            raise


def _results(calls: list[Any], n_jobs: int | None, prefer: str) -> Generator[Any, None, None]:
    from joblib import Parallel, delayed

    try:
        pool = Parallel(n_jobs=n_jobs, prefer=prefer, return_as="generator")
    except ValueError:  # the configured backend returns only whole lists
        return _in_rounds(calls, n_jobs)
    return pool(delayed(call)() for call in calls)


def _in_rounds(calls: list[Any], n_jobs: int | None) -> Generator[Any, None, None]:
    """For backends such as "multiprocessing", which neither stream results nor pickle lambdas."""
    from joblib import Parallel, delayed, effective_n_jobs

    with Parallel(n_jobs=n_jobs) as pool:
        for some in batches(len(calls), ITEMS_PER_ROUND * effective_n_jobs(n_jobs)):
            sent = (delayed(_call_pickled)(cloudpickle.dumps(calls[k])) for k in some)
            yield from map(cloudpickle.loads, pool(sent))


def _call_pickled(call: bytes) -> bytes:
    return cloudpickle.dumps(cloudpickle.loads(call)())


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController()


def _perform(job: _Job, task: Callable[[Any], T], item: Any) -> T:
    token = _current_job.set(job)
    try:
        with _blas().limit(limits=1) if job.is_remote else nullcontext(), interruptible():
            return task(item)
    finally:
        _current_job.reset(token)


@contextmanager
def interruptible() -> Iterator[None]:
    """After Ctrl-C, this block raises ``KeyboardInterrupt`` even if the code inside hid it.

    Compiled code can turn it into a ``SystemError``, and a bare ``except`` swallows it. Only the
    main thread receives Ctrl-C, so a worker thread stops on entry if its job has been cancelled.
    """
    job = _current_job.get()
    if job is not None and job.should_stop:
        raise KeyboardInterrupt
    with _recording_interrupts() as interrupts:
        try:
            yield
        except Exception:
            if not interrupts:
                raise
            raise KeyboardInterrupt from None
    if interrupts:
        raise KeyboardInterrupt


@contextmanager
def _recording_interrupts() -> Iterator[list[int]]:
    """A list that gains an entry whenever Ctrl-C raises ``KeyboardInterrupt`` in this thread."""
    if (outer := _interrupts.get()) is not None:
        yield outer
        return
    interrupts: list[int] = []
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield interrupts
        return

    def recording(number: int, frame: Any) -> None:
        try:
            handler(number, frame)
        except KeyboardInterrupt:
            interrupts.append(number)
            raise

    token = _interrupts.set(interrupts)
    try:
        signal.signal(signal.SIGINT, recording)
        yield interrupts
    finally:
        _interrupts.reset(token)
        signal.signal(signal.SIGINT, handler)
