"""Compiling: once, under any state of the cache, and without getting in the way of Ctrl-C."""

import _thread
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import pqr_cvx as pq
from pqr_cvx.solvers.structured import jit

# A package of the real ``jit`` and one small kernel, which takes a constant from another file.
KERNELS = """
from pqr_cvx.constants import FACTOR
from pqr_cvx.jit import kernel

@kernel
def scaled(x):
    return FACTOR * x
"""
SCRIPT = """
import numba
before = numba.config.CACHE_DIR
from pqr_cvx.kernels import scaled
print(scaled(3.0))
assert numba.config.CACHE_DIR == before
"""
NOTICE = "pqr_cvx: compiling the solver for this machine. It takes seconds.\n"


@pytest.fixture
def checkout(tmp_path):
    package = tmp_path / "checkout" / "pqr_cvx"
    package.mkdir(parents=True)
    shutil.copy(jit.__file__, package)
    for name, text in {"__init__": "", "constants": "FACTOR = 2", "kernels": KERNELS}.items():
        (package / f"{name}.py").write_text(text)
    return package.parent


def launch(folder, script=SCRIPT, **variables):
    inherited = {name: value for name, value in os.environ.items() if "NUMBA" not in name}
    env = inherited | {name: str(value) for name, value in variables.items()}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-B", "-c", script], cwd=folder, env=env, **pipes)


def test_one_process_compiles_and_a_damaged_or_missing_cache_is_no_obstacle(checkout, tmp_path):
    cache = tmp_path / "cache"
    together = [launch(checkout, NUMBA_CACHE_DIR=cache) for _ in range(2)]
    assert sorted(each.communicate() for each in together) == [("6.0\n", ""), ("6.0\n", NOTICE)]
    for file in cache.rglob("*.nb?"):
        file.write_bytes(file.read_bytes()[:40])
    assert launch(checkout, NUMBA_CACHE_DIR=cache).communicate() == ("6.0\n", NOTICE)
    assert launch(checkout, NUMBA_CACHE_DIR=cache).communicate() == ("6.0\n", "")  # whole again
    (tmp_path / "file").touch()
    unwritable = tmp_path / "file" / "folder"
    assert launch(checkout, NUMBA_CACHE_DIR=unwritable).communicate() == ("6.0\n", NOTICE)
    assert not list(checkout.rglob("*.nb?"))


@pytest.mark.skipif(sys.platform != "linux", reason="XDG_CACHE_HOME moves the user's cache folder")
def test_the_users_cache_serves_the_same_source_anywhere_and_no_other(checkout, tmp_path):
    cache, other = tmp_path / "cache", Path(shutil.copytree(checkout, tmp_path / "other"))
    assert launch(checkout, XDG_CACHE_HOME=cache).communicate() == ("6.0\n", NOTICE)
    assert list(cache.glob(f"pqr_cvx/pqr_cvx-{pq.__version__}-*/__pycache__/*.nbc"))
    assert not list(checkout.rglob("__pycache__"))
    assert launch(other, XDG_CACHE_HOME=cache).communicate() == ("6.0\n", "")
    (other / "pqr_cvx" / "constants.py").write_text("FACTOR = 5")
    assert launch(other, XDG_CACHE_HOME=cache).communicate() == ("15.0\n", NOTICE)


def test_auto_takes_clarabel_when_compiling_is_disabled():
    script = (
        "import pqr_cvx as pq; fit = pq.QuantReg('foodexp ~ income', pq.datasets.engel()).fit();"
        "print(fit.solver, fit.params.iloc[1, 0].round(4))"
    )
    assert launch(None, script, NUMBA_DISABLE_JIT=1).communicate() == ("clarabel 0.5602\n", "")


def test_ctrl_c_is_heard_while_a_kernel_is_compiling(ctrl_c, monkeypatch):
    released = threading.Event()

    def compiling(*_):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        released.wait(30)
        finished.append(True)

    finished = []
    monkeypatch.setattr(jit, "_compile_and_call", compiling)
    with pytest.raises(KeyboardInterrupt):
        jit.kernel(lambda x: x)(1.0)
    assert not finished
    released.set()


def test_ctrl_c_stops_a_long_fit(ctrl_c):
    wages = pq.datasets.wagepan()
    model = pq.PanelQR("lwage ~ union + C(year)", wages, "nr", quantiles=np.arange(1, 100) / 100)
    timer = threading.Timer(0.2, _thread.interrupt_main)
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        for _ in range(1000):
            model.fit(pq.L1(0.5))


def test_compiling_ahead_leaves_no_kernel_or_signature_for_later():
    script = """
import gc, cvxpy as cp, numpy as np, pqr_cvx as pq
from pqr_cvx.experiments.cli import main
from pqr_cvx.solvers.structured import jit
main(["compile"])
kernels = [each for each in gc.get_objects() if isinstance(each, jit.kernel)]
print([each.__name__ for each in kernels if each.compiled is None])
before = [list(each.compiled.signatures) for each in kernels]
wages, formula = pq.datasets.wagepan(), "lwage ~ union + exper"
pq.QuantReg(formula, wages, quantiles=np.arange(1, 20) / 20).fit()
pq.PanelQR(formula + "| year", wages, "nr").fit(pq.Custom(cp.norm2))
pq.PanelQR(formula, wages[:240], "nr").fit(pq.L1()).bootstrap(9, progress=False)
print(before == [each.compiled.signatures for each in kernels])
"""
    cache = {name: value for name, value in os.environ.items() if name == "NUMBA_CACHE_DIR"}
    assert launch(None, script, **cache).communicate()[0] == "The solver is compiled.\n[]\nTrue\n"
