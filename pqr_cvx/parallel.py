"""The one way that work is spread and stopped: joblib, with the user's own settings if any."""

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
ROUND = 4  # items for each worker at a time, on a backend that returns only whole lists


def generator(seed: int, replication: int) -> np.random.Generator:
    """A replication's random numbers, which do not depend on who runs it or when."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(replication,)))


def batches(count: int, size: int) -> list[range]:
    return [range(start, min(start + size, count)) for start in range(0, count, size)]


@dataclass
class _Job:
    """One call of ``run``. Threads cannot be killed, so they look here to see that it is over."""

    outer: "_Job | None" = None
    over: bool = False
    sent: bool = False  # whether this is a copy, in another process

    def __reduce__(self) -> tuple[Any, ...]:
        return _Job, (None, False, True)

    @property
    def abandoned(self) -> bool:
        return self.over or (self.outer is not None and self.outer.abandoned)


_current: ContextVar[_Job | None] = ContextVar("job", default=None)
_presses: ContextVar[list[int] | None] = ContextVar("presses", default=None)


def run(
    task: Callable[[Any], T],
    items: Sequence[Any],
    n_jobs: int | None,
    label: str | None,
    prefer: str = "threads",
) -> Generator[T, None, None]:
    """``task(item)`` for each item, in order, under a progress bar if there is a label.

    Threads suit the structured solver, which releases the interpreter, and start at once.
    """
    import joblib  # these two are slow to load, and a single fit needs neither
    from tqdm import tqdm

    if n_jobs is not None and (not isinstance(n_jobs, Integral) or n_jobs == 0):
        raise DataError(f"n_jobs is a number of workers, or -1 for every core, not {n_jobs!r}.")
    backend, configured = joblib.parallel.get_active_backend()
    if n_jobs is None:  # joblib forgets a configured n_jobs when threads are preferred
        n_jobs = configured
    job = _Job(outer=_current.get())
    calls = [partial(_perform, job, task, item) for item in items]
    with _blas().limit(limits=1):
        if backend.supports_return_generator or joblib.effective_n_jobs(n_jobs) == 1:
            pool = joblib.Parallel(n_jobs=n_jobs, prefer=prefer, return_as="generator")
            done = pool(joblib.delayed(call)() for call in calls)
        else:
            done = _in_rounds(calls, n_jobs)
        try:
            # Any value for disable= would override the user's TQDM_DISABLE.
            hidden: dict[str, Any] = {} if label else {"disable": True}
            with tqdm(desc=label, total=len(items), leave=False, delay=2, **hidden) as bar:
                for result in done:
                    yield result
                    bar.update()
        except BaseException:
            job.over = True
            with warnings.catch_warnings(action="ignore"):  # joblib's, on the cancelled tasks
                done.close()
            raise


def _in_rounds(calls: list[Any], n_jobs: int | None) -> Generator[Any, None, None]:
    """For backends such as "multiprocessing", which neither stream results nor pickle lambdas."""
    from joblib import Parallel, delayed, effective_n_jobs

    with Parallel(n_jobs=n_jobs) as pool:
        for some in batches(len(calls), ROUND * effective_n_jobs(n_jobs)):
            sent = (delayed(_call_pickled)(cloudpickle.dumps(calls[k])) for k in some)
            yield from map(cloudpickle.loads, pool(sent))


def _call_pickled(call: bytes) -> bytes:
    return cloudpickle.dumps(cloudpickle.loads(call)())


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController()


def _perform(job: _Job, task: Callable[[Any], T], item: Any) -> T:
    token = _current.set(job)
    try:
        with _blas().limit(limits=1) if job.sent else nullcontext(), interruptible():
            return task(item)
    finally:
        _current.reset(token)


@contextmanager
def interruptible() -> Iterator[None]:
    """Make Ctrl-C leave this block as ``KeyboardInterrupt``, whatever the code inside makes of it.

    Compiled code turns it into a ``SystemError``, and a bare ``except`` swallows it. A worker
    thread never receives it, and so stops on entering the block once its caller has gone.
    """
    job = _current.get()
    if job is not None and job.abandoned:
        raise KeyboardInterrupt
    with _watching() as presses:
        try:
            yield
        except Exception as error:
            if not presses and not _from_interrupt(error):
                raise
            raise KeyboardInterrupt from None
    if presses:
        raise KeyboardInterrupt


@contextmanager
def _watching() -> Iterator[list[int]]:
    """A list that gains an entry whenever Ctrl-C raises ``KeyboardInterrupt`` in this thread."""
    if (outer := _presses.get()) is not None:
        yield outer
        return
    presses: list[int] = []
    usual = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(usual):
        yield presses
        return

    def noting(number: int, frame: Any) -> None:
        try:
            usual(number, frame)
        except KeyboardInterrupt:
            presses.append(number)
            raise

    token = _presses.set(presses)
    try:
        signal.signal(signal.SIGINT, noting)
        yield presses
    finally:
        _presses.reset(token)
        signal.signal(signal.SIGINT, usual)


def _from_interrupt(error: BaseException) -> bool:
    """Whether an interrupt is among the causes that an exception names."""
    causes: list[BaseException] = []
    while error.__cause__ is not None and error.__cause__ not in causes:
        error = error.__cause__
        causes.append(error)
    return any(isinstance(cause, KeyboardInterrupt) for cause in causes)
