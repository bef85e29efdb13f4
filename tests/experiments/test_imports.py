"""The studies and the benchmark use the library as any other program would."""

import ast
from pathlib import Path

import pytest

import pqr_cvx as pq

ROOT = Path(__file__).parents[2] / "experiments"
PUBLIC = {"pqr_cvx": pq.__all__, "pqr_cvx.simulate": pq.simulate.__all__}


@pytest.mark.parametrize("study", sorted(path.name for path in ROOT.glob("[a-z]*")))
def test_a_study_imports_only_public_names(study):
    paths = [ROOT / study] if study.endswith(".py") else (ROOT / study).glob("*.py")
    nodes = [node for path in paths for node in ast.walk(ast.parse(path.read_bytes()))]
    private = [
        f"{node.module}.{alias.name}"
        for node in nodes
        if isinstance(node, ast.ImportFrom) and node.module.startswith("pqr_cvx")
        for alias in node.names
        if not node.module.startswith("pqr_cvx.experiments")
        and alias.name not in PUBLIC.get(node.module, [])
    ]
    assert private == []
