"""The check that a penalty and constraints can follow individuals into a resample."""

from dataclasses import replace

import cvxpy as cp
import numpy as np

from pqr_cvx.arrays import Array, median, typical_size
from pqr_cvx.errors import PenaltyError
from pqr_cvx.fitting.convex import minimise
from pqr_cvx.inference.clusters import Clusters, individuals
from pqr_cvx.inference.schemes import Pairs
from pqr_cvx.model import atoms
from pqr_cvx.model.program import Program, Variables


def each_alone(program: Program) -> list[Program]:
    """The program with each term of its penalty alone, and with its constraints alone."""
    alone = [replace(program, penalty=part, constraints=None) for part in program.active]
    return [*alone, replace(program, penalty=None)] if program.constraints else alone


def culprit(alone: Program) -> str:
    return repr(alone.penalty) if alone.active else "A constraint"


def require_resamplable(program: Program, clusters: Clusters | None = None) -> None:
    """Refuse a penalty or constraint that ties data to positions, not to individuals.

    Shuffling the individuals together with their effects must change no value.
    """
    if not program.active and not program.constraints:
        return
    pairs = Pairs(program.panel, clusters or individuals(program.panel))
    order = np.random.default_rng(0).permutation(pairs.clusters.count)
    shuffled = pairs.of(order)
    if (shuffled.origin == program.panel.origin).all():
        shuffled = pairs.of(np.roll(order, 1))
    for alone in each_alone(program):
        if _has_own_variables(alone):  # only the optimum says what values those should take
            one, other = (minimise(p).objective for p in (program, program.on(shuffled)))
            unchanged = bool(np.isclose(one, other, rtol=1e-6, atol=0))
        else:
            unchanged = _same_values(alone, alone.on(shuffled))
        if not unchanged:
            raise PenaltyError(
                f"{culprit(alone)} changes when individuals are reordered, so it holds "
                "per-individual data that cannot follow a resample. Read that data from the panel "
                "(v.panel in a constraint):\n\n"
                "    class Mine(pq.Penalty):\n"
                "        def expression(self, effects, panel):\n"
                '            return cp.norm1(cp.multiply(panel.per_entity("column"), effects))'
            )


def _has_own_variables(program: Program) -> bool:
    v = program.variables()
    blocks = {id(x) for x in v.blocks.values()}
    return any(id(x) not in blocks for node in _expressions(v) for x in node.variables())


def _same_values(program: Program, shuffled: Program) -> bool:
    """At random values of the blocks: typical ones, large ones, and small positive ones."""
    y, rng = program.panel.y, np.random.default_rng(0)
    size = typical_size(y - median(y))
    noise = {name: size * rng.normal(size=shape) for name, shape in program.layout.shapes.items()}
    v, moved = program.variables(), shuffled.variables()
    before, after = _expressions(v), _expressions(moved)
    places = {
        block.name: block.labels.get_indexer(reordered.labels)
        for block, reordered in zip(program.blocks, shuffled.blocks, strict=True)
    }
    for change in (lambda a: a, lambda a: 1e3 * a, lambda a: np.abs(a) / 10):
        for name, at in places.items():
            v.blocks[name].value = change(noise[name])
            moved.blocks[name].value = change(noise[name][at])
        one, other = _values(before), _values(after)
        slack = 1e-12 * np.abs(one[np.isfinite(one)]).sum()
        if one.shape != other.shape or not np.allclose(one, other, 1e-9, slack, equal_nan=True):
            return False
    return True


def _expressions(v: Variables) -> list[cp.Expression]:
    """The penalty's terms, and what each constraint bounds."""
    program = v.program
    nodes = [program.expression(part, v) for part in program.active]
    for constraint in program.restrict(v):
        two_sided = isinstance(constraint, atoms.Inequality | atoms.Equality)
        nodes += [constraint.expr] if two_sided else constraint.args
    return nodes


def _values(nodes: list[cp.Expression]) -> Array:
    with np.errstate(all="ignore"):
        return np.sort(np.concatenate([np.zeros(0), *(np.ravel(node.value) for node in nodes)]))
