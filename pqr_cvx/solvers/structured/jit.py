"""Just-in-time compilation by numba, and the cache of compiled code.

A ``kernel`` runs as machine code, whether Python or another kernel calls it. A ``helper`` is
compiled into any kernel that calls it, and stays a Python function otherwise. Kernels allocate
nothing and return only numbers, so they never call back into Python, where a pending Ctrl-C would
turn into a ``SystemError``.
"""

import hashlib
import sqlite3
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cache, update_wrapper
from importlib.metadata import version
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
import platformdirs
from numba.core import event
from numba.extending import overload, register_jitable, typeof_impl

from pqr_cvx.solvers import fenchel_young

Function = Callable[..., Any]

IS_DISABLED = bool(numba.config.DISABLE_JIT)  # type: ignore[attr-defined]
OPTIONS: Any = {
    # Sums may be reordered, but infinities and NaN keep their meaning.
    "fastmath": {"reassoc", "contract", "arcp", "nsz"},
    "error_model": "numpy",
    # Without inlining, a caller would round differently when freshly compiled and when cached.
    "forceinline": True,
}
COMPILED_FILES = [*sorted(Path(__file__).parent.rglob("*.py")), Path(fenchel_young.__file__)]
# Read on import, so that it is the source that runs even if the files are edited later.
SOLVER_SOURCE = b"".join(path.read_bytes() for path in COMPILED_FILES)
LOCK_TIMEOUT = 60  # seconds to wait for another process to compile, before compiling here too


def compiled_as(implementation: Function) -> Callable[[Function], Function]:
    """Let kernels call the decorated function. They run ``implementation`` in its place."""

    def register(function: Function) -> Function:
        overload(function, jit_options=OPTIONS, strict=False)(lambda *_: implementation)
        return function

    return register


def helper(function: Function) -> Function:
    """Let kernels call this function."""
    return register_jitable(**OPTIONS)(function)


class kernel:
    """A function that is compiled when first called, and runs without the interpreter's lock."""

    def __init__(self, function: Function) -> None:
        update_wrapper(self, function)
        self.function = function
        self.compiled: Function | None = None

    def __call__(self, *arguments: Any) -> Any:
        if self.compiled is not None:
            return self.compiled(*arguments)
        self.compiled, result = _on_another_thread(_compile_and_call, self.function, arguments)
        return result


@typeof_impl.register(kernel)
def _type_in_compiled_code(callee: kernel, _: Any) -> Any:
    """A kernel that calls another reuses its machine code, if Python has called that one before."""
    return numba.typeof(callee.compiled or _without_cache(callee.function))


@cache
def _without_cache(function: Function) -> Function:
    return numba.njit(nogil=True, **OPTIONS)(function)


def _on_another_thread(task: Function, *arguments: Any) -> Any:
    """Run a task while this thread waits and can take Ctrl-C, which LLVM would lose or garble."""
    outcome: Future[Any] = Future()

    def run() -> None:
        try:
            outcome.set_result(task(*arguments))
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome.result()


def _compile_and_call(function: Function, arguments: tuple[Any, ...]) -> tuple[Function, Any]:
    """The compiled function, from the cache if that is usable, and the result of its first call."""
    with event.install_listener("numba:compile", _CompilationNotice()):
        for is_retry in False, True:
            with suppress(Exception):  # a damaged or unwritable cache can raise anything
                copy = _copy_in_cache(Path(function.__code__.co_filename))
                code = function.__code__.replace(co_filename=str(copy))
                relocated = FunctionType(code, function.__globals__)
                with _locked(copy.parent):
                    compiled = numba.njit(nogil=True, cache=True, **OPTIONS)(relocated)
                    if is_retry:
                        compiled.recompile()  # which discards what was cached
                    return compiled, compiled(*arguments)
        compiled = _without_cache(function)
        return compiled, compiled(*arguments)


def is_cache_empty() -> bool:
    """Whether the cache can be written, and has no code from this version of the solver."""
    with suppress(OSError):
        return not IS_DISABLED and not any(_copy_in_cache(Path(__file__)).parent.rglob("*.nbi"))
    return False


@cache
def _copy_in_cache(source: Path) -> Path:
    """A copy of a source file in the user's cache folder, or under ``NUMBA_CACHE_DIR``.

    numba saves code beside the file that defines it, and pip would leave that behind in
    site-packages. So kernels are attributed to this copy. Its folder is named by a hash of the
    whole solver, since numba would miss an edit to a helper or a constant in another file.
    """
    digest = hashlib.sha256(numba.__version__.encode() + SOLVER_SOURCE)
    root = numba.config.CACHE_DIR or platformdirs.user_cache_dir("pqr_cvx")  # type: ignore[attr-defined]
    copy = Path(root, f"pqr_cvx-{version('pqr_cvx')}-{digest.hexdigest()[:16]}", source.name)
    copy.parent.mkdir(parents=True, exist_ok=True)
    with _locked(copy.parent):
        if not copy.exists():
            copy.write_bytes(source.read_bytes())
    return copy


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Let one process at a time compile into this folder. The others then load what it saved."""
    with ExitStack() as stack:
        with suppress(sqlite3.Error):  # SQLite's lock is portable, and dies with its process
            lock = sqlite3.connect(folder / "compiling.lock", timeout=LOCK_TIMEOUT)
            stack.enter_context(closing(lock)).execute("BEGIN EXCLUSIVE")
        yield


class _CompilationNotice(event.Listener):
    def on_start(self, event: Any) -> None:
        if event.data["dispatcher"].py_func.__module__.startswith("pqr_cvx."):
            _announce_once()

    def on_end(self, event: Any) -> None:
        pass


@cache
def _announce_once() -> None:
    print("pqr_cvx: compiling the solver for this machine. It takes seconds.", file=sys.stderr)
