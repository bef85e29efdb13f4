"""The README and the manual run as written, do what they claim, and link to what exists."""

import contextlib
import re
import runpy
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import pqr_cvx as pq

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def script(page):
    """A page's Python blocks, each on its own line numbers so that a traceback finds it."""
    text, code = read(page), ""
    for block in FENCE.finditer(text):
        if block[1] == "python":
            code += "\n" * (text.count("\n", 0, block.start(2)) - code.count("\n")) + block[2]
    return code


@cache
def run(page):
    """The names that a page's examples leave behind."""
    with TemporaryDirectory() as folder, contextlib.chdir(folder):
        path = Path(Path(page).name)
        path.write_text(script(page), encoding="utf-8")
        try:
            return runpy.run_path(str(path), run_name="__main__")
        finally:
            plt.close("all")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", read(page)), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.filterwarnings("error:The choice is at the edge")
@pytest.mark.parametrize("page", [page for page in PAGES if script(page)])
def test_examples_run_with_their_own_imports(page):
    assert run(page)["pq"] is pq


def test_quantiles_cross_without_the_constraint_and_not_with_it():
    names = run("docs/estimators.md")
    assert np.diff(names["crossing"].fitted_values).min() < -1
    assert np.diff(names["ordered"].fitted_values).min() > -1e-4
    assert names["ordered"].crossing_share == 0 < names["crossing"].crossing_share


def test_scad_shrinks_large_effects_less_than_l1():
    names = run("docs/penalties.md")
    truth = names["sparse"].groupby("id").effect.first()
    large = truth[truth.abs() > 2]
    l1, scad = (
        ((large - names[fit].effects[large.index]) * np.sign(large)).mean()
        for fit in ("by_l1", "by_scad")
    )
    assert l1 > 0.5
    assert abs(scad) < l1 / 3
    assert names["by_scad"].zero_effects > len(truth) / 2


def test_individual_means_remove_the_shrinkage_bias():
    names = run("docs/estimators.md")
    assert names["plain"].params.loc["x", 0.5] > 1.15
    assert names["with_means"].params.loc["x", 0.5] == pytest.approx(1, abs=0.06)


def test_the_constraint_gives_one_premium():
    names = run("docs/estimators.md")
    assert np.ptp(names["common"].params.loc["union"]) < 1e-6
    assert np.ptp(names["fixed"].params.loc["union"]) > 1e-3


def test_columns_are_dropped_from_the_right():
    terms = run("docs/data.md")["kept"].panel.terms
    assert terms == ("Intercept", "exper", *(f"C(year)[T.{year}]" for year in range(1981, 1987)))


def test_a_longer_run_extends_its_checkpoint():
    names = run("docs/simulation.md")
    start = names["longer"].draws.query("rep < 40").reset_index(drop=True)
    pd.testing.assert_frame_equal(start, names["study"].draws)


def test_half_of_quantregs_lambda_gives_its_lasso(engel):
    # quantreg 5.94: rq(foodexp ~ income, data = engel, tau = 0.25, method = "lasso", lambda = 2e4)
    fit = pq.QuantReg("foodexp ~ income", engel, quantiles=0.25).fit(pq.L1(1e4, on="slopes"))
    assert fit.params[0.25].tolist() == pytest.approx([176.3325294, 0.3648972], rel=1e-6)


def test_every_public_name_is_in_the_api_page():
    listed = set(re.findall(r"`(\w+)[`(]", read("docs/api.md")))
    assert {*pq.__all__, *pq.simulate.__all__, *pq.datasets.__all__} - listed == set()


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", FENCE.sub("", read(page))):
        name, _, anchor = link.partition("#")
        target = (ROOT / page).parent / name if name else ROOT / page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []
