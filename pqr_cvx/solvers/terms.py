"""The penalty and the constraints alone, compiled once for all the fits that share them."""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
from scipy.sparse.linalg import lsqr

from pqr_cvx.solvers.conic import LOCK, Conic, compile_problem, fingerprint
from pqr_cvx.solvers.scaling import Scaled, leading
from pqr_cvx.solvers.structured.presolve import Presolved, presolve

KEEP_PROBLEMS = 32
KEEP_ENTRIES = 3_000_000  # matrix entries, over all kept problems but the newest


@dataclass(frozen=True, eq=False)
class Terms:
    """What is known about a penalty with its largest λ set to one."""

    level_free: bool  # whether a constant can move between the effects and the intercepts
    presolved: Presolved | None  # None when it needs cones
    entries: int


_kept: OrderedDict[Hashable, Terms] = OrderedDict()


def forget() -> None:
    """Drop what is kept, so that a benchmark's next fit pays for its compilation."""
    with LOCK:
        _kept.clear()


def compiled_terms(scaled: Scaled) -> tuple[Terms, float]:
    """The compiled terms and the λ that multiplies them.

    The key is the expression itself, not the penalty object, so an edited closure or new
    per-individual data can never meet a stale entry.
    """
    program = scaled.program
    with LOCK:
        v = scaled.variables()
        terms, constraints = program.terms(v), program.restrict(v)
        top = max((lam for lam, _ in terms), default=1.0)
        terms = [(float(f"{lam / top:.14g}"), term) for lam, term in terms]
        seen = {variable.id: k for k, variable in enumerate(leading(v))}
        key = program.shapes, fingerprint([terms, constraints], seen)
        if key not in _kept:
            objective = sum(lam * term for lam, term in terms)
            _kept[key] = _analyse(compile_problem(objective, constraints, leading(v)), scaled)
        _kept.move_to_end(key)
        while len(_kept) > KEEP_PROBLEMS or (
            len(_kept) > 1 and sum(t.entries for t in _kept.values()) > KEEP_ENTRIES
        ):
            _kept.popitem(last=False)
        return _kept[key], top


def _analyse(c: Conic, scaled: Scaled) -> Terms:
    effects, (p, K) = scaled.program.shapes
    n, levels = int(np.prod(effects)), K if len(effects) == 2 else 1
    # One column for each level: every effect up by one, and its intercepts down.
    shift = np.zeros((len(c.q), levels))
    shift[np.arange(n), np.arange(n) // max(effects[0], 1)] = 1
    shift[n + p * np.arange(K), np.arange(K) % levels] = -1
    # A variable that many rows share, such as a mean of the effects, may move along.
    shared = np.flatnonzero(np.diff(c.A.indptr) > 3)
    if len(shared := shared[shared >= n + K * p]):
        for column in shift.T:
            column[shared] = lsqr(c.A[:, shared], -c.A @ column, atol=0, btol=0, iter_lim=50)[0]
    flat = all((abs(M @ shift) <= 1e-10 * (abs(M) @ abs(shift))).all() for M in (c.A, c.P, c.q))
    presolved = presolve(c, n, K * p) if c.polyhedral else None
    return Terms(n > 0 and flat, presolved, c.A.nnz + len(c.q))
