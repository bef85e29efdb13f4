"""The names that docstring examples use."""

import cvxpy as cp
import matplotlib
import pytest

import pqr_cvx as pq

matplotlib.use("agg")


@pytest.fixture(scope="session", autouse=True)
def _example_names(doctest_namespace):
    data = {"wages": pq.datasets.wagepan(), "engel": pq.datasets.engel()}
    doctest_namespace.update(pq=pq, cp=cp, **data)
