"""Imports run one way, and every public name is documented."""

import ast
import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import pqr_cvx as pq

ROOT = Path(pq.__file__).parent
# A module may import from its own layer and from earlier ones.
LAYERS = [
    *("errors", "tolerances", "arrays", "validation", "parallel", "datasets", "data", "model"),
    *("least_squares", "solvers", "identification"),
    *("fitting", "inference", "tuning", "report", "results", "estimators", "simulate"),
]


def imported(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_run_one_way():
    backwards = []
    for path in set(ROOT.rglob("*.py")) - {ROOT / "__init__.py"}:
        allowed = LAYERS[: LAYERS.index(Path(path.relative_to(ROOT).parts[0]).stem) + 1]
        for name in imported(path):
            package, layer, *_ = [*name.split("."), None]
            if package == "pqr_cvx" and layer not in allowed:
                backwards.append((path.name, name))
    assert backwards == []


def test_a_fit_loads_no_plotting_or_optional_package():
    code = (
        "import sys, pqr_cvx as pq; pq.QuantReg('foodexp ~ income', pq.datasets.engel()).fit();"
        "print(*{'matplotlib', 'polars', 'distributed', 'maketables', 'joblib'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []


PUBLIC = {
    name: value
    for module in (pq, pq.simulate, pq.datasets)
    for name in module.__all__
    if not inspect.ismodule(value := getattr(module, name))
}


@pytest.mark.parametrize("name", PUBLIC)
def test_every_public_name_has_an_example(name):
    assert ">>>" in PUBLIC[name].__doc__


def test_every_public_method_has_a_docstring():
    bare = [
        f"{name}.{attribute}"
        for name, value in PUBLIC.items()
        if inspect.isclass(value)
        for attribute, member in inspect.getmembers(value)
        if not attribute.startswith("_")
        and (inspect.isfunction(member) or isinstance(member, property))
        and not inspect.getdoc(member)
    ]
    assert bare == []
