"""Seeded random problems in the solvers' own form, and Clarabel's optimum on the same arrays."""

import cvxpy as cp
import numpy as np
from scipy import sparse

from pqr_cvx.arrays import Indicators
from pqr_cvx.model.piecewise import Pieces
from pqr_cvx.solvers import structured
from pqr_cvx.solvers.certificate import certify
from pqr_cvx.solvers.problem import Columns, Cones, Problem, Rows, Terms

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


def objective(problem, warm_start=None):
    certificate = certify(problem, structured.solve(problem, warm_start))
    assert certificate is not None
    return certificate.objective


def pooled(X, y, K, A, box):
    pieces = np.array([LOSSES["check"](tau) for tau in np.arange(1, K + 1) / (K + 1)], float)
    rows, width = Rows(*(np.full(A.shape[0], float(value)) for value in box)), A.shape[1]
    none = sparse.csr_array((0, width))
    P, cones = sparse.csr_array((width, width)), Cones(np.zeros(0, int))
    terms = Terms(sparse.csr_array(A), rows, P, np.zeros(width), 0.0, none, np.zeros(0), cones)
    columns = (Columns(np.asfortranarray(X), False, 0),)
    pieces = Pieces(*np.moveaxis(pieces, 2, 0), constant=np.zeros(K))
    return Problem(y, np.ones(len(y)), pieces, columns, terms)
