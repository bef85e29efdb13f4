"""Compiling: once, under any state of the cache, and without getting in the way of Ctrl-C."""

import _thread
import importlib
import inspect
import os
import pkgutil
import subprocess
import sys
import threading

import numpy as np
import pytest

import pqr_cvx as pq
from pqr_cvx.solvers import structured

SCRIPT = """
import os, sys, types
package = types.ModuleType("pqr_cvx")  # the package's own imports would take most of the time
package.__path__ = [{root!r}]
sys.modules["pqr_cvx"] = package
for name in "solvers", "solvers.structured":
    sys.modules["pqr_cvx." + name] = module = types.ModuleType("pqr_cvx." + name)
    module.__path__ = [os.path.join({root!r}, *name.split("."))]
import numpy as np
from pqr_cvx.solvers.structured import rows
x = np.random.default_rng(0).uniform(1, 2, (rows.LINES, 999))
print(rows.weigh(x, x[:4].copy(), 0.0).hex())
"""


def launch(cache, **more):
    code, env = SCRIPT.format(root=pq.__path__[0]), {"NUMBA_CACHE_DIR": str(cache), **more}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", code], env=os.environ | env, **pipes)


def test_one_process_compiles_and_a_damaged_or_missing_cache_is_no_obstacle(tmp_path):
    together = [process.communicate() for process in [launch(tmp_path), launch(tmp_path)]]
    assert sorted(errors.count("\n") for _, errors in together) == [0, 1]
    assert "compiling the solver" in together[0][1] + together[1][1]
    bits = together[0][0]
    assert bits == together[1][0] != ""
    for file in tmp_path.rglob("*.nb?"):
        file.write_bytes(file.read_bytes()[:40])
    assert launch(tmp_path).communicate()[0] == bits
    assert launch(tmp_path).communicate() == (bits, "")  # and the cache is whole again
    (tmp_path / "file").touch()
    only_there = {"NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator"}
    assert launch(tmp_path / "file" / "folder", **only_there).communicate()[0] == bits


def test_kernels_use_nothing_from_another_file():
    """numba's cache would not notice an edit to it."""
    for found in pkgutil.iter_modules(structured.__path__, structured.__name__ + "."):
        module = importlib.import_module(found.name)
        imported = [line for line in inspect.getsource(module).splitlines() if "import " in line]
        names = set(" ".join(imported).replace(",", " ").split()) - {"np", "uint64", "range"}
        for value in vars(module).values():
            if hasattr(value, "py_func"):
                attributes = {"rows", "skyline"} if found.name.endswith("loop") else set()
                assert not (set(value.py_func.__code__.co_names) - attributes) & names


def test_ctrl_c_stops_a_long_fit(ctrl_c):
    wages = pq.datasets.wagepan()
    model = pq.PanelQR("lwage ~ union + C(year)", wages, "nr", quantiles=np.arange(1, 100) / 100)
    timer = threading.Timer(0.2, _thread.interrupt_main)
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        for _ in range(1000):
            model.fit(pq.L1(0.5))
