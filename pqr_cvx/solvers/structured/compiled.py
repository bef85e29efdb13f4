"""How a loop becomes machine code: when first needed, once, and whatever state the cache is in.

numba's cache watches only the file that defines a kernel, so a kernel uses helpers and constants
from its own file alone. Kernels allocate nothing and return only numbers. They therefore never
call back into Python, where a pending Ctrl-C would turn into a ``SystemError``.
"""

import hashlib
import sqlite3
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numba
import platformdirs
from numba import njit
from numba.core import event

OPTIONS: dict[str, Any] = {
    # Sums may be reordered, but infinities and NaN keep their meaning.
    "fastmath": {"reassoc", "contract", "arcp", "nsz"},
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
    "_nrt": False,
}
# Left as calls, helpers would round differently when freshly compiled and when cached.
INLINED: dict[str, Any] = {"forceinline": True, "no_cpython_wrapper": True}
helper: Any = njit(**INLINED, **OPTIONS)
# These round as Python does.
STRICT: dict[str, Any] = OPTIONS | {"fastmath": False}
strict_helper: Any = njit(**INLINED, **STRICT)


def kernel(function: Callable[..., Any], **options: Any) -> Any:
    """Compile a function that Python calls. It runs without the interpreter's lock."""
    if numba.config.DISABLE_JIT:
        return function
    dispatcher = njit(nogil=True, **OPTIONS | options)(function)
    with suppress(OSError, RuntimeError):  # no folder is writable, so the code stays in memory
        copy = _cached_source(Path(function.__code__.co_filename))
        function.__code__ = function.__code__.replace(co_filename=str(copy))
        dispatcher.enable_caching()
        # Loading would first import the whole compiler, which these kernels do not need to run.
        dispatcher._cache.load_overload = dispatcher._cache._load_overload
    dispatcher.compile = partial(_compile_aside, dispatcher)
    return dispatcher


strict_kernel = partial(kernel, fastmath=False)


@cache
def _cached_source(source: Path) -> Path:
    """A copy of a source file in the user's cache folder, beside which numba saves its code."""
    text = source.read_bytes()
    digest = hashlib.sha256(text + Path(__file__).read_bytes() + numba.__version__.encode())
    root = numba.config.CACHE_DIR or platformdirs.user_cache_dir("pqr_cvx")
    copy = Path(root, f"pqr_cvx-{version('pqr_cvx')}", digest.hexdigest()[:16], source.name)
    if not copy.exists():
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(text)
    return copy


def _compile_aside(dispatcher: Any, signature: Any) -> Any:
    """Compile on another thread, since Ctrl-C is lost or garbled if it lands inside LLVM."""
    pool = ThreadPoolExecutor(1)
    done = pool.submit(_compile, dispatcher, signature)
    pool.shutdown(wait=False)
    return done.result()


def _compile(dispatcher: Any, signature: Any) -> Any:
    load_or_compile = partial(type(dispatcher).compile, dispatcher, signature)
    with _alone(dispatcher.stats.cache_path), event.install_listener("numba:compile", _Notice()):
        with suppress(Exception):  # a damaged or unwritable cache file can raise anything
            return load_or_compile()
        if signature not in dispatcher.overloads:
            with suppress(Exception):
                dispatcher._cache.flush()
                return load_or_compile()
        dispatcher._cache.disable()
        return load_or_compile()


@contextmanager
def _alone(folder: str | None) -> Iterator[None]:
    """Wait for any process that is compiling into this folder, and then load what it saved."""
    with ExitStack() as stack:
        if folder:
            with suppress(sqlite3.Error):  # SQLite's lock is portable, and dies with its process
                lock = sqlite3.connect(Path(folder, "compiling.lock"), timeout=60)
                stack.enter_context(closing(lock)).execute("BEGIN EXCLUSIVE")
        yield


class _Notice(event.Listener):
    def on_start(self, event: Any) -> None:
        if event.data["dispatcher"].py_func.__module__.startswith(__package__):
            _say_why()

    def on_end(self, event: Any) -> None:
        pass


@cache
def _say_why() -> None:
    print("pqr_cvx: compiling the solver for this machine. It takes seconds.", file=sys.stderr)
