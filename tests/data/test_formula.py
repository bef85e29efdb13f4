"""A formula means what it seems to mean, or is refused with the way to write it."""

import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import pqr_cvx as pq

REFUSED = {
    "y ~ x + x**2": "I(x**2)",
    "y ~ x + x^2": "I(x**2)",
    "y ~ x*x": "I(x**2)",
    "y ~ v + x:x": "I(x**2)",
    "y ~ (x - 1)**2": "I((x - 1)**2)",
    "y ~ log(w)**2": "I(log(w)**2)",
    "y ~ `x`**3": "I(`x`**3)",
    "y ~ I(x^2)": "x**2",
    "y - x ~ v": "I(y - x)",
    "y ~ x / 100": "I()",
    "y ~ pd.cut(x, 3)": 'context={"pd": pd}',
    "y ~ 2:x": "I()",
    "y ~ x +": "Nothing follows",
    "y ~ x.shift(1)": "Write lag(x)",
    "y ~ np.diff(x)": "Write lag(x)",
    "y ~ L2.x": "Write lag(x, 2)",
    "y ~ C(t, levels=[0, 1])": "leaves out some of the categories",
    "y ~ C(t, Treatment(9))": "Cannot evaluate C(t, Treatment(9))",
    "y ~ x + EntityEffects": "entity=",
    "y ~ .": "by name",
    "y ~ x + kinds": "Did you mean 'kind'?",
    "y ~ log(Cost)": "Did you mean 'cost'?",
    "y ~ mine(x)": 'context={"mine": mine}',
    "y ~ x - 1": "own intercept",
    "y ~ x + y": "y is the outcome",
    "y ~ factor(t)": "C(x)",
    "x + v": "needs an outcome",
    "y ~ (x": "Cannot read",
    "y ~ log(t)": "log(t) is infinite or undefined in 24 of the rows",
    "log(x) ~ v": "log(x) is infinite or undefined",
    "y ~ C(kind.map({'a': 1, 'b': 2}))": "is infinite or undefined",
    "y ~ np.roll(x, 1)": "np.roll(x, 1) depends on the order of the rows",
    "y ~ I(x - x[0])": "I(x - x[0]) depends on the order of the rows",
    "y ~ I((t > 5) * 1 - (t[0] > 5))": "depends on the order of the rows",
    "y ~ I(x - x.iloc[-1])": "depends on the order of the rows",
    "y ~ I(x * x.index)": "depends on the order of the rows",
    "y ~ I(x[::-1])": "depends on the order of the rows",
    "y ~ I(3)": "does not give one value for each row",
    "y ~ x + id[t]": 'write "y ~ t | id + id[t]"',
    "y ~ x + kind[np.log(w)]": "kind + kind[np.log(w)]",
    "y ~ x + id[[x]]": 'write "y ~ x | id + id[x]"',
    "y ~ x | id[[x]]": "Write id[x]",
    "y ~ i(t, ref=5)": "C(t, Treatment(5))",
    "y ~ log1p(t)": "Write np.log1p()",
    "y ~ sqrt(w)": "Write np.sqrt()",
    "y ~ ln(w)": "Write np.log(x)",
    "y ~ s(x)": "Write bs(x, df=5)",
    "y ~ l(x)": "Write lag(x)",
    "y ~ as.factor(t)": "Write C(t)",
    "y ~ c.x##c.t": "Write x*t",
    "y ~ v + c.x#i.kind": "Write x:C(kind)",
    "y ~ ib2.t": "Write C(t, Treatment(2))",
}


@pytest.mark.parametrize(("formula", "message"), REFUSED.items(), ids=list(REFUSED))
def test_a_formula_that_would_mislead_is_refused(panel, formula, message):
    with pytest.raises(pq.DataError, match=re.escape(message)):
        pq.PanelQR(formula, panel, "id")


MEANT = {
    "(x + v)**2": lambda d: [d.x, d.v, d.x * d.v],
    "I((x - 1)**2)": lambda d: [(d.x - 1) ** 2],
    "{x**2}": lambda d: [d.x**2],
    "np.log(np.sqrt(w)**2)": lambda d: [np.log(d.w)],
    "I((x > 0) | (v > 0))": lambda d: [(d.x > 0) | (d.v > 0)],
    "I(kind == 'a')": lambda d: [d.kind == "a"],
    "np.where(x > 0, x, v)": lambda d: [d.x.where(d.x > 0, d.v)],
    "I(x - x.mean())": lambda d: [d.x - d.x.mean()],
    "C(kind, Treatment('b'))": lambda d: [d.kind == "a", d.kind == "c"],
    "x.map(lambda a: a**3)": lambda d: [d.x**3],
    "I(w.apply(lambda a: np.log(a)))": lambda d: [np.log(d.w)],
    "x.map(lambda a: cube(a - knot))": lambda d: [(d.x - 0.5) ** 3],
    "I([max(a, knot) for a in x])": lambda d: [d.x.clip(0.5)],
    "I(x - x[x > 0].mean())": lambda d: [d.x - d.x[d.x > 0].mean()],
    "exp10(x)": lambda d: [10**d.x],
    "C(np.where(x > 0, 'hi', 'lo'))": lambda d: [d.x <= 0],
    "np.where(x > 0, 'hi', 'lo')": lambda d: [d.x <= 0],
    "Q('x') + v + z - v": lambda d: [d.x, d.z],
    "cube(x - knot)": lambda d: [(d.x - 0.5) ** 3],
}


@pytest.mark.parametrize(("terms", "by_hand"), MEANT.items(), ids=list(MEANT))
def test_terms_are_the_columns_that_pandas_makes(panel, terms, by_hand):
    data, context = panel.sample(frac=1, random_state=0), {"cube": lambda x: x**3, "knot": 0.5}
    fit = pq.PooledLS(f"y ~ {terms}", data, "id", context=context).fit()
    X = np.column_stack([np.ones(len(data)), *by_hand(data)])
    assert_allclose(fit.params["mean"], np.linalg.lstsq(X, data.y)[0], atol=1e-7)


@pytest.mark.parametrize("term", ["I(outside)", "I(x * outside)", "I(other.v)"])
def test_values_from_outside_the_frame_are_never_misaligned(panel, term):
    context = {"outside": panel.v.to_numpy(), "other": panel}
    with pytest.raises(pq.DataError, match="Make it a column of the data"):
        pq.PanelQR(f"y ~ {term}", panel, "id", context=context)


def test_scale_drops_only_the_missing_row(panel):
    fit = pq.PooledLS("y ~ scale(x)", panel.assign(x=panel.x.mask(panel.index == 2))).fit()
    rest = panel.drop(2)
    assert fit.dropped_rows == 1
    assert_allclose(
        fit.params["mean"], np.polyfit(rest.x - rest.x.mean(), rest.y, 1)[::-1] * [1, rest.x.std()]
    )


@pytest.mark.parametrize("name", ["log wage", "a.b", "années", "a:b", "share %", "x**2", "a|b"])
def test_backticks_take_any_name(panel, name):
    data = panel.rename(columns={"x": name, "y": "the y"})
    for rest in ("", " + I(`{}`**2) + kind"):
        odd = pq.PooledLS(f"`the y` ~ `{name}`" + rest.format(name), data).fit()
        plain = pq.PooledLS("y ~ x" + rest.format("x"), panel).fit()
        assert_allclose(odd.params, plain.params)
        assert odd.params.index[1] == name


def test_a_dotted_name_inside_a_call_needs_backticks(panel):
    with pytest.raises(pq.DataError, match=r"Write `my\.x` in backticks"):
        pq.QuantReg("y ~ I(my.x**2)", panel.rename(columns={"x": "my.x"}))


def test_a_column_may_share_a_function_name_until_both_are_used(panel):
    data = panel.rename(columns={"x": "exp"})
    assert_allclose(
        pq.PooledLS("y ~ exp + I(exp**2)", data).fit().params,
        pq.PooledLS("y ~ x + I(x**2)", panel).fit().params,
    )
    with pytest.raises(pq.DataError, match="'exp' hides"):
        pq.PooledLS("y ~ exp + exp(v)", data)


def test_a_misspelt_entity_gets_the_nearest_name(wages):
    with pytest.raises(pq.DataError, match="Did you mean 'nr'"):
        pq.PanelQR("lwage ~ union", wages, entity="NR")


def test_names_that_differ_only_in_punctuation_stay_apart(panel):
    odd = panel.rename(columns={"x": "a b", "v": "a.b", "w": "a b c"})
    fit = pq.PooledLS("y ~ scale(`a b`) + scale(`a.b`) + I(`a b c` * `a b`)", odd).fit()
    plain = pq.PooledLS("y ~ scale(x) + scale(v) + I(w * x)", panel).fit()
    assert fit.params.index[1:].tolist() == ["scale(`a b`)", "scale(`a.b`)", "I(`a b c` * `a b`)"]
    assert_allclose(fit.params, plain.params)
    assert_allclose(fit.predict(odd.head(3)), plain.fitted_values.head(3))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantiles": [25, 50]}, "between 0 and 1"),
        ({"quantiles": [0, 0.5]}, "between 0 and 1"),
        ({"quantiles": [0.5, 0.5]}, "repeats"),
        ({"quantiles": []}, "list of numbers"),
        ({"quantiles": "0.5"}, "list of numbers"),
        ({"quantiles": [0.25, 0.5], "quantile_weights": [1]}, "2 positive numbers"),
        ({"quantiles": [0.25, 0.5], "quantile_weights": [1, -1]}, "2 positive numbers"),
        ({"effects": "random"}, "'shared', 'by_quantile'"),
        ({"correlated": 1}, "True, False or a list"),
        ({"weights": pd.Series([1.0])}, "name of a column"),
    ],
)
def test_bad_arguments_are_refused(panel, options, message):
    with pytest.raises(pq.DataError, match=message):
        pq.PanelQR("y ~ x", panel, "id", **options)


def test_unknown_keywords_and_negative_lambdas_are_refused(panel):
    model = pq.PanelQR("y ~ x", panel, "id")
    with pytest.raises(TypeError, match="taus"):
        pq.PanelQR("y ~ x", panel, "id", taus=[0.5])
    with pytest.raises(TypeError, match="lam"):
        model.fit(lam=1)
    with pytest.raises(pq.PenaltyError, match="zero or more"):
        pq.L1(-1)
    with pytest.raises(pq.PenaltyError, match="negative"):
        model.path(pq.L1(), [-1, 1])
    with pytest.raises(pq.PenaltyError, match=r"pq\.L1\(0\.5\)"):
        model.fit(0.5)
    with pytest.raises(pq.DataError, match="solver must be one of"):
        model.fit(solver="no such solver")


def test_quantiles_from_arange_have_clean_labels(engel):
    fit = pq.QuantReg("foodexp ~ income", engel, quantiles=np.arange(0.1, 0.45, 0.1)).fit()
    assert fit.params.columns.tolist() == [0.1, 0.2, 0.3, 0.4]
