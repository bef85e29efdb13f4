"""The structured solver on seeded random problems, against Clarabel on the same arrays."""

from dataclasses import replace

import cvxpy as cp
import numpy as np
import pytest
from scipy import sparse

from pqr_cvx.arrays import Indicators
from pqr_cvx.errors import DataError, SolverError
from pqr_cvx.model.piecewise import Pieces
from pqr_cvx.solvers import design, structured
from pqr_cvx.solvers.certificate import certify
from pqr_cvx.solvers.problem import Columns, Cones, Guess, Problem, Rows, Terms
from pqr_cvx.solvers.structured import (
    cores,
    driver,
    elimination,
    interior,
    limits,
    parts,
    screening,
    simplex,
)

INF = np.inf
LOSSES = {  # each piece's knot, lo, hi and κ
    "check": lambda t: [(0, t - 1, t, 0)],
    "squares": lambda t: [(0, -INF, INF, 1)],
    "smoothed": lambda t: [(0, t - 1, t, 0.3)],
    "expectile": lambda t: [(0, -INF, 0, 1 / (1 - t)), (0, 0, INF, 1 / t)],
    "dead zone": lambda t: [(-0.2, t - 1, 0, 0), (0.3, 0, t, 0)],
}
PENALTIES = [
    "none",
    "lasso",
    "ridge",
    "fused",
    "sum",
    "groups",
    "ball",
    "ordered",
    "form",
    "slopes",
]


def random_blocks(rng, n, T, K, p, further):
    entity = np.repeat(np.arange(n), rng.integers(1, 2 * T, n))
    N = len(entity)
    X = np.column_stack([np.ones(N), rng.normal(size=(N, p - 1))])
    if p > 8:
        X[:, 4:] *= rng.random((N, p - 4)) < 0.08
    design = sparse.csr_array(X) if rng.random() < 0.3 else np.asfortranarray(X)
    matrices = [(design, False), (Indicators(entity, n + 1), rng.random() < 0.7)]
    for size in further:
        values = rng.normal(size=N) if rng.random() < 0.3 else None
        matrices.append((Indicators(rng.integers(0, size, N), size, values), rng.random() < 0.5))
    columns, start = [], 0
    for matrix, shared in matrices:
        columns.append(Columns(matrix, bool(shared), start))
        start += matrix.shape[1] * (1 if shared else K)
    y = X[:, :4].sum(axis=1) + rng.normal(size=n)[entity] + rng.standard_t(3, N)
    return y, entity, tuple(columns), start


def random_terms(rng, kind, columns, K, size):
    """A penalty of this kind, on one of the blocks."""
    block = columns[0] if kind == "slopes" else columns[rng.integers(1, len(columns))]
    on = block.start + np.arange(block.matrix.shape[1] * (1 if block.shared else K))
    groups = np.array_split(rng.permutation(on), rng.integers(1, len(on) // 2 + 1))
    width = size + (len(groups) if kind == "groups" else 0)
    unit, lam = sparse.eye_array(width, format="csr"), 10 ** rng.uniform(-1.5, 0.5)
    A, box, P, q = unit[on[:0]], (0, -lam, lam, 0), 0 * unit[:0].T @ unit[:0], np.zeros(width)
    G, h, sizes = A, np.zeros(0), []
    if kind in ("lasso", "slopes", "ridge"):
        A, box = unit[on], (0, -INF, INF, 1 / lam) if kind == "ridge" else box
    elif kind == "fused":
        A = unit[on[1:]] - unit[on[:-1]]
    elif kind == "sum":
        A, box = sparse.csr_array(unit[on].sum(axis=0)[None]), (1, -INF, INF, 0)
    elif kind == "ordered":
        A, box = unit[on[1:]] - unit[on[:-1]], (0.1, -INF, 0, 0)
    elif kind == "form":
        differences = unit[on[1:]] - 2 * unit[on[:-1]]
        P = lam * differences.T @ differences
    elif kind == "groups":
        G = -unit[np.concatenate([[size + k, *group] for k, group in enumerate(groups)])]
        sizes, h = [len(group) + 1 for group in groups], np.zeros(G.shape[0])
        q[size:] = lam * np.sqrt(sizes)
    elif kind == "ball":
        G = sparse.vstack([sparse.csr_array((1, width)), unit[on]], format="csr")
        sizes, h = [len(on) + 1], np.r_[3 * lam, np.full(len(on), 0.1)]
    rows = Rows(*(np.full(A.shape[0], float(value)) for value in box))
    return Terms(A, rows, sparse.csr_array(P), q, 0.0, G, h, Cones(np.array(sizes, int)))


def random_problem(seed, n=None, T=4, K=None, p=None, loss=None, penalty=None, further=None):
    rng = np.random.default_rng(seed)
    n, K, p = n or rng.integers(5, 45), K or rng.integers(1, 4), p or rng.choice([2, 3, 6, 45])
    further = rng.integers(3, 12, rng.integers(3)) if further is None else further
    y, entity, columns, size = random_blocks(rng, n, T, K, p, further)
    loss = loss or rng.choice(["check", "check", *LOSSES])
    pieces = np.array([LOSSES[loss](tau) for tau in np.arange(1, K + 1) / (K + 1)], float)
    pieces = Pieces(*np.moveaxis(pieces, 2, 0), constant=np.zeros(K))
    terms = random_terms(rng, penalty or PENALTIES[seed % len(PENALTIES)], columns, K, size)
    weights = np.ones(len(y))
    if rng.random() < 0.5:
        weights = np.maximum(rng.poisson(1, n), np.arange(n) < 2)[entity].astype(float)
    return Problem(y, weights, pieces, columns, terms)


def as_cvxpy(r, lo, hi, kappa, weights, constraints):
    """Σ weights f(r), with f(r) the least of hi u - lo v + (r - u + v)² / 2κ over u, v >= 0."""
    u, v = (cp.Variable(r.shape, nonneg=True) if abs(side) < INF else None for side in (hi, lo))
    total = (0 if u is None else hi * weights @ u) - (0 if v is None else lo * weights @ v)
    rest = r - (0 if u is None else u) + (0 if v is None else v)
    if kappa == 0:
        constraints.append(rest == 0)
        return total
    return total + weights @ cp.square(rest) / (2 * kappa)


def clarabel_objective(problem):
    terms, constraints = problem.terms, []
    z = cp.Variable(len(terms.q))
    total = terms.q @ z + (cp.quad_form(z, cp.psd_wrap(terms.P)) / 2 if terms.P.nnz else 0)
    for k, pieces in enumerate(np.stack(problem.pieces[:4], axis=2)):
        r = problem.y
        for matrix, shared, start in problem.columns:
            whole = matrix.tocsr() if isinstance(matrix, Indicators) else sparse.csr_array(matrix)
            at = start + (0 if shared else k * whole.shape[1])
            r = r - whole @ z[at : at + whole.shape[1]]
        for knot, *shape in pieces:
            total += as_cvxpy(r - knot, *shape, problem.weights, constraints)
    if len(terms.rows.b):
        b, *shape = (part[0] for part in terms.rows)
        total += as_cvxpy(b - terms.A @ z, *shape, np.ones(len(terms.rows.b)), constraints)
    slack, at = terms.h - terms.G @ z if len(terms.h) else None, 0
    for size in terms.cones.second_order:
        constraints.append(cp.SOC(slack[at], slack[at + 1 : at + size]))
        at += size
    return cp.Problem(cp.Minimize(total), constraints).solve(cp.CLARABEL)


def objective(problem, guess=None):
    certificate = certify(problem, structured.solve(problem, guess))
    assert certificate is not None
    return certificate.objective


@pytest.mark.parametrize("seed", range(40))
def test_blocks_pieces_and_cones_agree_with_clarabel(seed):
    problem = random_problem(seed)
    assert objective(problem) == pytest.approx(clarabel_objective(problem), rel=1e-6, abs=1e-6)


@pytest.fixture
def paths(monkeypatch):
    """Every path that was followed."""
    followed, follow = [], interior.Path.follow

    def recording(path, *limits):
        if path not in followed:
            followed.append(path)
        follow(path, *limits)

    monkeypatch.setattr(interior.Path, "follow", recording)
    return followed


def unscreened(problem, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(driver, "FEW_ROWS", INF)
        return objective(problem)


@pytest.mark.parametrize("way", ["quantiles first", "dense core", "sparse core", "iterative core"])
@pytest.mark.parametrize("seed", range(50, 60))
def test_every_elimination_reaches_the_same_optimum(seed, way, monkeypatch):
    expected, bordered = objective(random_problem(seed, n=40, K=2, p=3)), elimination._bordered

    def biased(where, tail, clique):
        wanted = way == "quantiles first" and clique.max() >= 0
        return bordered(where, tail, clique)._replace(seconds=0 if wanted else 1e9)

    monkeypatch.setattr(elimination, "_bordered", biased)
    if way == "iterative core":
        monkeypatch.setattr(cores, "choose", cores.IterativeCore)
    if way == "sparse core":
        monkeypatch.setattr(cores, "choose", cores.SparseCore)
    assert objective(random_problem(seed, n=40, K=2, p=3)) == pytest.approx(expected, rel=1e-7)


def test_large_crossed_blocks_are_peeled(paths):
    problem = random_problem(3, n=1500, T=2, K=1, p=2, loss="check", penalty="ridge", further=[900])
    assert objective(problem) == pytest.approx(clarabel_objective(problem), rel=1e-6)
    assert paths[-1].system.S.counts


@pytest.mark.parametrize("seed", range(4))
def test_the_compiled_loop_gives_the_same_bits(seed, paths, monkeypatch):
    problem = random_problem(seed, p=3, loss="check", penalty="lasso")
    monkeypatch.setattr(interior, "WARM_UP", 0)
    compiled = structured.solve(problem)
    assert paths[0].is_plain()
    monkeypatch.setattr(interior, "QUICK", 0)
    assert all(map(np.array_equal, structured.solve(problem), compiled))


def test_a_quadratic_problem_takes_no_steps_beyond_its_start(paths):
    objective(random_problem(0, n=30, p=3, loss="squares", penalty="ridge"))
    assert paths[0].steps == 0


def test_unknowns_that_nothing_touches_are_zero():
    problem = random_problem(0, n=30, K=1, p=3, penalty="none", further=[])
    _, (individuals, _, start) = problem.columns
    weights = (individuals.codes % 3 > 0).astype(float)
    effects = structured.solve(replace(problem, weights=weights)).z[start:]
    assert not effects[::3].any() and effects[1::3].all()


@pytest.mark.parametrize("seed", range(20))
def test_screened_rows_change_no_optimum_whatever_the_guess(seed, paths, monkeypatch):
    loss = ["check", "check", "smoothed", "dead zone"][seed % 4]
    problem = random_problem(seed, n=120, T=120, K=2, p=3, loss=loss, further=[4][: seed % 3])
    rng, first = np.random.default_rng(seed), structured.solve(problem)
    assert paths[-1].stack.losses < first.loss_dual[..., problem.weights > 0].size
    good, residuals = Guess(first.z, first.loss_dual), design.residuals(problem, first.z)
    drawn = replace(problem, weights=problem.weights * rng.exponential(size=len(problem.y)))
    expected = unscreened(drawn, monkeypatch)
    wild = good._replace(z=rng.normal(size=len(first.z)))
    for guess in (
        None,
        good,
        good._replace(loss_dual=None),
        Guess(None, None, lambda: residuals),
        wild,
    ):
        assert objective(drawn, guess) == pytest.approx(expected, rel=1e-8)


@pytest.mark.parametrize(("n", "T"), [(1, 60_000), (100, 600), (25_000, 4)])
def test_a_subsample_starts_one_large_fit(n, T, monkeypatch):
    problem = random_problem(
        4, n=max(n, 3), T=T, K=1, p=2, loss="check", penalty="lasso", further=[]
    )
    problem = replace(problem, weights=np.ones(len(problem.y)))
    starts, solve = [], screening.solve
    monkeypatch.setattr(
        screening, "solve", lambda *given: starts.append(given[-1]()) or solve(*given)
    )
    monkeypatch.setattr(driver.pilot, "BAND", 0.3)
    assert objective(problem) == pytest.approx(unscreened(problem, monkeypatch), rel=1e-9)
    assert starts[0] is not None


def pooled(X, y, K, A, box):
    pieces = np.array([LOSSES["check"](tau) for tau in np.arange(1, K + 1) / (K + 1)], float)
    rows, width = Rows(*(np.full(A.shape[0], float(value)) for value in box)), A.shape[1]
    none = sparse.csr_array((0, width))
    P, cones = sparse.csr_array((width, width)), Cones(np.zeros(0, int))
    terms = Terms(sparse.csr_array(A), rows, P, np.zeros(width), 0.0, none, np.zeros(0), cones)
    columns = (Columns(np.asfortranarray(X), False, 0),)
    pieces = Pieces(*np.moveaxis(pieces, 2, 0), constant=np.zeros(K))
    return Problem(y, np.ones(len(y)), pieces, columns, terms)


@pytest.mark.parametrize("K", [1, 2])
def test_a_wide_lasso_holds_most_columns_at_exactly_zero(K, paths):
    rng, guess = np.random.default_rng(K), None
    X = np.column_stack([np.ones(50), rng.normal(size=(50, 199))])
    y, slopes = X[:, :4].sum(axis=1) + rng.normal(size=50), np.arange(200 * K) % 200 > 0
    for lam in 30, 8, 5:
        problem = pooled(
            X, y, K, sparse.eye_array(200 * K, format="csr")[slopes], (0, -lam, lam, 0)
        )
        answer = structured.solve(problem, guess)
        assert certify(problem, answer).objective == pytest.approx(
            clarabel_objective(problem), rel=1e-6
        )
        assert np.mean(answer.z == 0) > 0.6
        guess = Guess(answer.z, answer.loss_dual)
    assert {path.stack.A.spans.shape[0] for path in paths} == {1}  # the quantiles came apart


def test_few_of_many_constraints_are_ever_used(paths):
    rng = np.random.default_rng(0)
    X = np.column_stack([np.ones(2500), rng.normal(size=(2500, 2))])
    y = X[:, 1] + np.exp(X[:, 2]) * rng.normal(size=2500)
    problem = pooled(X, y, 2, np.hstack([X, -X]), (0, -INF, 0, 0))
    answer = structured.solve(problem)
    assert certify(problem, answer).objective == pytest.approx(
        clarabel_objective(problem), rel=1e-6
    )
    assert answer.row_dual.min() < -1 and max(len(path.stack.lifts) for path in paths) < 1000


def test_an_unbounded_problem_is_an_error():
    problem = random_problem(0, n=10, p=2, loss="check", penalty="none")
    with pytest.raises(SolverError):
        structured.solve(replace(problem, terms=replace(problem.terms, q=problem.terms.q + 1e3)))


def test_a_factor_beyond_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(limits, "MAX_ENTRIES", 10_000)
    problem = random_problem(0, n=1000, T=4, K=1, p=2, penalty="none", further=[800])
    with pytest.raises(DataError, match="too large"):
        structured.solve(problem)


@pytest.mark.parametrize("penalty", ["lasso", "ridge", "slopes"])
def test_quantiles_that_share_nothing_reach_the_same_optimum_apart(penalty, paths, monkeypatch):
    drawn = (random_problem(seed, K=3, p=3, penalty=penalty, further=[]) for seed in range(50))
    problem = next(found for found in drawn if not found.columns[1].shared)
    together = objective(problem)
    monkeypatch.setattr(parts, "SMALL", 0)
    assert objective(problem) == pytest.approx(together, rel=1e-6)
    assert len(paths) == 1 + 3


def wide_lasso(seed, ties=False):
    """A function of λ, with rows of any weight and kinks of any slope."""
    rng = np.random.default_rng(seed)
    X = np.column_stack([np.ones(120), rng.normal(size=(120, 159))])
    X = np.round(X) if ties else X
    y = X[:, :6].sum(axis=1) + (rng.integers(3, size=120) if ties else rng.standard_t(3, 120))
    A = sparse.diags_array(rng.choice([-2, 0.5, 1], 160), format="csr")[1:]
    weights = np.ones(120) if ties else rng.exponential(size=120) * (rng.random(120) > 0.1)
    return lambda lam: replace(pooled(X, y, 1, A, (0, -lam, lam, 0)), weights=weights)


@pytest.mark.parametrize("seed", range(5))
def test_pivots_from_another_optimum_reach_the_only_one(seed):
    at = wide_lasso(seed)
    answer = structured.solve(at(5.0))
    for lam in 4.0, 1.5, 6.0:
        answer = simplex.solve(at(lam), Guess(answer.z))
        assert certify(at(lam), answer).gap < 1e-12
        assert answer.z == pytest.approx(structured.solve(at(lam)).z, abs=1e-5)


def test_pivots_leave_a_choice_among_optima_to_the_interior_point_method():
    problem = wide_lasso(0)(2.0)
    X, z = problem.columns[0].matrix.copy(), structured.solve(problem).z
    used, unused = np.flatnonzero(abs(z) > 1e-6)[1], np.flatnonzero(abs(z) < 1e-9)[0]
    slopes = problem.terms.A.data
    X[:, unused] = X[:, used] * abs(slopes[unused - 1] / slopes[used - 1])  # a twin, at one price
    twins = replace(problem, columns=(Columns(X, False, 0),), memo={})
    assert simplex.solve(twins, Guess(z)) is None
    assert abs(structured.solve(twins, Guess(z)).z[[used, unused]]).min() > 1e-4


def test_ties_do_not_stop_a_wide_path():
    at, guess = wide_lasso(1, ties=True), None
    for lam in 12.0, 8.0, 5.0:
        answer = structured.solve(at(lam), guess)
        expected = clarabel_objective(at(lam))
        assert certify(at(lam), answer).objective == pytest.approx(expected, rel=1e-6)
        guess = Guess(answer.z, answer.loss_dual)


@pytest.mark.parametrize("penalty", ["none", "lasso", "ridge", "slopes"])
@pytest.mark.parametrize("loss", ["check", "dead zone"])
def test_settled_effects_leave_the_problem_and_return_optimal(penalty, loss, paths, monkeypatch):
    problem = random_problem(7, n=2500, T=4, K=2, p=3, loss=loss, penalty=penalty, further=[])
    monkeypatch.setattr(elimination, "LEFT", INF)
    found = objective(problem)
    if penalty != "ridge":  # whose own row is always in doubt
        assert paths[-1].system.envelope.head < paths[0].system.envelope.head / 2
    assert found == pytest.approx(unscreened(problem, monkeypatch), rel=1e-9)
