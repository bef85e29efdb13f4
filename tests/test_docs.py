"""The README and the manual run as written, do what they claim, and link to what exists.

``python tests/test_docs.py docs/PAGE.md`` rewrites the output and the figures that a page shows.
"""

import contextlib
import io
import re
import runpy
import sys
from decimal import Decimal
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import cvxpy as cp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import pqr_cvx as pq

ROOT = Path(__file__).parents[1]
PAGES = [
    "README.md",
    "CONTRIBUTING.md",
    *sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md")),
]
FENCE = re.compile(r"^```(\S*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
# A Python block, and any output and figure that stand directly under it.
EXAMPLE = re.compile(
    r"^```python\n(?P<code>.*?)^```\n"
    r"(\n```text\n(?P<output>.*?)^```\n)?"
    r"(\n!\[[^]]*\]\((?P<figure>[^)]+)\))?",
    re.MULTILINE | re.DOTALL,
)
DECIMAL = re.compile(r"-?\d+\.\d+(?:e[-+]\d+)?")


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def examples(page):
    return list(EXAMPLE.finditer(read(page)))


def script(page):
    """A page's Python blocks, each on its own line numbers so that a traceback finds it."""
    text, code = read(page), ""
    for block in examples(page):
        code += "\n" * (text.count("\n", 0, block.start("code")) - code.count("\n"))
        code += block["code"] + "end_of_block()\n"
    return code


@cache
def run(page):
    """The names that a page's examples leave behind, and each one's ``printed`` and ``drawn``."""
    printed, drawn, stdout = [], [], io.StringIO()

    def end_of_block():
        printed.append(stdout.getvalue()[sum(map(len, printed)) :])
        drawn.append(plt.gcf() if plt.get_fignums() else None)
        plt.close("all")

    with TemporaryDirectory() as folder, contextlib.chdir(folder):
        path = Path(Path(page).name)
        path.write_text(script(page), encoding="utf-8")
        with contextlib.redirect_stdout(stdout):
            names = runpy.run_path(str(path), {"end_of_block": end_of_block}, "__main__")
    return names | {"printed": printed, "drawn": drawn}


def results(page):
    """Each example, with what it printed and the figure that it drew."""
    return zip(examples(page), run(page)["printed"], run(page)["drawn"], strict=True)


def rewrite(page):
    text = read(page)
    for block, printed, figure in reversed(list(results(page))):
        if block["output"] is not None:
            lines = "".join(f"{line.rstrip()}\n" for line in printed.splitlines())
            text = text[: block.start("output")] + lines + text[block.end("output") :]
        if block["figure"]:
            figure.savefig((ROOT / page).with_name(block["figure"]), dpi=100, bbox_inches="tight")
    (ROOT / page).write_text(text, encoding="utf-8")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", read(page)), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.filterwarnings("error:The choice is at the edge")
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)])
def test_examples_give_the_output_that_they_show(page):
    assert run(page)["pq"] is pq
    for block, printed, figure in results(page):
        assert figure or not block["figure"]
        if (shown := block["output"]) is None:
            continue
        assert DECIMAL.sub("#", printed).split() == DECIMAL.sub("#", shown).split()
        for actual, stated in zip(DECIMAL.findall(printed), DECIMAL.findall(shown), strict=True):
            last_digit = 10.0 ** Decimal(stated).as_tuple().exponent
            assert float(actual) == pytest.approx(float(stated), 1e-3, 2.5 * last_digit), printed


def test_quantiles_cross_without_the_constraint_and_not_with_it():
    names = run("docs/model.md")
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
    names = run("docs/model.md")
    assert np.ptp(names["common"].params.loc["union"]) < 1e-6
    assert np.ptp(names["free"].fit().params.loc["union"]) > 1e-3


def test_columns_are_dropped_from_the_right():
    terms = run("docs/data.md")["kept"].panel.terms
    assert terms == ("Intercept", "exper", *(f"C(year)[T.{year}]" for year in range(1981, 1987)))


def test_a_longer_run_extends_its_checkpoint():
    names = run("docs/simulation.md")
    start = names["longer"].draws.query("rep < 20").reset_index(drop=True)
    pd.testing.assert_frame_equal(start, names["study"].draws)


def test_half_of_quantregs_lambda_gives_its_lasso(engel):
    # quantreg 5.94: rq(foodexp ~ income, data = engel, tau = 0.25, method = "lasso", lambda = 2e4)
    fit = pq.QuantReg("foodexp ~ income", engel, quantiles=0.25).fit(pq.L1(1e4, on="slopes"))
    assert fit.params[0.25].tolist() == pytest.approx([176.3325294, 0.3648972], rel=1e-6)


def test_every_public_name_is_in_the_reference():
    listed = set(re.findall(r"^   ([\w.]+)$", read("docs/api.rst"), re.MULTILINE))
    names = set(pq.__all__) - {"simulate", "datasets"}
    names |= {f"simulate.{name}" for name in pq.simulate.__all__}
    names |= {f"datasets.{name}" for name in pq.datasets.__all__}
    assert listed == names


def test_the_citation_is_of_this_version():
    assert f"\nversion: {pq.__version__}\n" in read("CITATION.cff")


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", FENCE.sub("", read(page))):
        name, _, anchor = link.partition("#")
        target = (ROOT / page).parent / name if name else ROOT / page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def check_loss(r, taus):
    return sum(cp.sum(cp.pos(r[:, k]) + (tau - 1) * r[:, k]) for k, tau in enumerate(taus))


def by_hand(y, fitted, taus, penalty=0):
    """The optimum of the mean check loss over the quantiles, plus a penalty."""
    loss = check_loss(np.asarray(y)[:, None] - fitted, taus) / len(taus)
    return cp.Problem(cp.Minimize(loss + penalty)).solve(solver=cp.CLARABEL)


def with_intercept(*columns):
    return np.column_stack([np.ones(len(columns[0])), *columns])


def test_the_gallery_finds_the_break_and_the_curve():
    names = run("docs/gallery.md")
    sizes = names["sizes"].statistics.set_index("term")
    assert sizes.estimate.abs().idxmax() == "3"
    assert sizes.conf_low["3"] > 0
    curve = names["curve"].statistics.estimate
    assert np.corrcoef(curve, np.sin(names["grid"].x))[0, 1] > 0.95
    assert names["study"].failures.empty


def test_the_gallerys_groups_are_the_best_for_their_paths():
    names = run("docs/gallery.md")
    data = names["data"].assign(y=lambda d: d.y + (d.id % 2) * (6 + 3 * d.t))
    fit = names["Paths"]("y ~ x", data, "id", "t", groups=2).fit()
    assert fit.extras["groups"].tolist() == [i % 2 for i in range(25)]
    X = np.column_stack([data.x, pd.get_dummies(data.id % 2 * 6 + data.t)]).astype(float)
    expected = by_hand(data.y, X @ cp.Variable((13, 1)), [0.5])
    assert fit.resids.abs().sum().item() / 2 == pytest.approx(expected, rel=1e-6)


def test_the_gallerys_interquantile_shrinkage_solves_its_problem():
    names, taus = run("docs/gallery.md"), [0.25, 0.5, 0.75]
    data = names["data"]
    free = pq.PanelQR("y ~ x", data, "id", quantiles=taus).fit().params.loc["x"]
    b, alpha = cp.Variable((2, 3)), cp.Variable((25, 1))
    fitted = with_intercept(data.x) @ b + alpha[data.id.values] @ np.ones((1, 3))
    penalty = 0.02 * (1 / (abs(np.diff(free)) + 0.01)) @ cp.abs(cp.diff(b[1]))
    fit = names["Interquantile"]("y ~ x", data, "id", quantiles=taus, lam=0.02).fit()
    assert fit.objective == pytest.approx(by_hand(data.y, fitted, taus, penalty), rel=1e-6)
    assert "Standard errors" in str(pq.table(names["interquantile"](data).fit.bootstrap(5)))


def test_the_gallerys_double_selection_keeps_what_explains_the_treatment():
    names = run("docs/gallery.md")
    data = names["data"].assign(x=lambda d: d.x + 3 * d.z)
    fit = names["DoubleSelection"]("y ~ x + z + C(t)", data, "id", lam=25).fit()
    assert fit.params.index[fit.params[0.5] != 0].tolist() == ["Intercept", "x", "z"]
    expected = by_hand(data.y, with_intercept(data.x, data.z) @ cp.Variable((3, 1)), [0.5])
    assert fit.resids.abs().sum().item() / 2 == pytest.approx(expected, rel=1e-6)
    assert "Standard errors" in str(pq.table(names["double_selection"](data).fit.bootstrap(5)))


def test_the_gallerys_censored_fit_takes_its_three_steps():
    data = pq.simulate.Design(n=101, T=3, beta=2.0).draw(seed=1).assign(y=lambda d: d.y.clip(0))
    X, y, b = with_intercept(data.x), data.y.values, cp.Variable((2, 1))
    rows = X @ np.linalg.lstsq(X, 1.0 * (y > 0))[0] > 0.3 + 0.05
    for _ in range(2):
        by_hand(y[rows], X[rows] @ b, [0.7])
        rows = X @ b.value.ravel() > 0
    fit = run("docs/gallery.md")["Censored"]("y ~ x", data, "id", quantiles=0.7).fit()
    np.testing.assert_allclose(fit.params, b.value, atol=1e-4)


def test_the_gallerys_superquantile_is_the_mean_of_the_upper_half():
    superquantile, taus = run("docs/gallery.md")["superquantile"], np.linspace(0.55, 0.95, 5)
    data = pq.simulate.Design(n=200, T=3, beta=1.0).draw(seed=1)
    fit = superquantile(data).fit
    c, b, w = cp.Variable(5), cp.Variable(), 1 / (1 - taus) / (1 / (1 - taus)).sum()
    r = [data.y.values - c[k] - b * data.x.values for k in range(5)]
    loss = sum(w[k] * cp.sum(cp.pos(r[k]) + (taus[k] - 1) * r[k]) for k in range(5))
    expected = cp.Problem(cp.Minimize(loss + 5 * fit.penalty.lam * b**2)).solve(solver=cp.CLARABEL)
    assert fit.objective == pytest.approx(expected, rel=1e-6)
    errors = data.y - fit.params.loc["x"].mean() * data.x
    upper_mean = errors[errors > errors.median()].mean()
    assert fit.params.loc["Intercept"].mean() == pytest.approx(upper_mean, abs=0.06)


@pytest.mark.filterwarnings("ignore:The choice is at the edge")  # a flat curve wants the largest λ
def test_the_gallerys_statistics_are_scored_in_a_simulation():
    names = run("docs/gallery.md")

    class Flat(pq.simulate.Design):
        def truth(self, quantile):
            return {"level": 0.0}

    def level(idea):
        grid = pd.DataFrame({"x": [0.0]})
        statistic = lambda fit: {"level": fit.predict(grid).mean(axis=None)}  # noqa: E731
        return lambda data: idea(data).fit.bootstrap(5, statistic=statistic)

    ideas = {name: level(names[name]) for name in ("p_spline", "superquantile")}
    bias = pq.simulate.run(Flat(n=30), ideas, reps=3).summary().set_index("estimator").bias
    assert abs(bias["p_spline"]) < 0.5 < bias["superquantile"]


if __name__ == "__main__":
    for page in sys.argv[1:]:
        rewrite(page)
