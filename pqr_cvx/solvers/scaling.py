"""A program in the units that solvers need, while its penalty still sees the user's."""

from dataclasses import dataclass
from functools import lru_cache

import cvxpy as cp
import numpy as np

from pqr_cvx.arrays import Array, median, typical_size
from pqr_cvx.program import Program, Variables


@dataclass(frozen=True, eq=False)
class Scaled:
    """Solvers work on y / scale and on every variable / scale, and minimise objective / unit."""

    program: Program
    y: Array  # centred, with any wild values pulled in
    centre: float
    scale: float
    unit: float

    @classmethod
    def of(cls, program: Program) -> "Scaled":
        panel = program.panel
        centre = median(panel.y) if panel.source.intercept else 0.0
        y = panel.y - centre
        scale = typical_size(y)
        unit = scale**program.loss.degree * panel.weights.sum() / len(y)
        return cls(program, y, centre, scale, unit)

    def variables(self) -> Variables:
        panel, (effects, params) = self.program.panel, self.program.shapes
        shift = np.zeros(params)
        shift[0] = self.centre
        alpha, beta = _variables(effects, params)
        return Variables(panel, alpha, beta, panel.design, (panel.source.basis, shift))


@lru_cache(maxsize=64)
def _variables(
    effects: tuple[int, ...], params: tuple[int, int]
) -> tuple[cp.Variable, cp.Variable]:
    # Sharing them between fits is safe: they are only compiled, and never given values.
    return cp.Variable(effects) if effects[0] else None, cp.Variable(params)


def leading(v: Variables) -> list[cp.Variable]:
    return [v.unknown] if v.effects is None else [v.effects, v.unknown]
