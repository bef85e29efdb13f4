"""The default grid of multiples of a penalty."""

import numpy as np

from pqr_cvx import validation
from pqr_cvx.arrays import Array, median, typical_size
from pqr_cvx.data.panel import Panel
from pqr_cvx.errors import PenaltyError
from pqr_cvx.fitting import scales
from pqr_cvx.fitting.estimate import Estimate
from pqr_cvx.fitting.method import Method
from pqr_cvx.model.blocks import PARAMS
from pqr_cvx.model.program import Program
from pqr_cvx.tuning.criteria import RESIDUAL_CAP, room

POINTS = 25


def checked_lams(lams: object) -> Array:
    values = validation.numbers("lams", lams)
    if values.min() < 0:
        raise PenaltyError(f"λ cannot be negative, and lams holds {values.min():g}.")
    return values


def default_grid(method: Method, panel: Panel) -> Array:
    """Zero, then a geometric grid that ends where the fit stops changing.

    A wide model, whose slopes could fit every row, has no use for zero.
    """
    program = method.program(panel)
    if top := _known_top(program):
        return np.r_[0, np.geomspace(top / 200, top * 1.01, POINTS - 1)]
    trials = _Trials(method, program)
    top = trials.plateau()
    if trials.wide:
        return np.geomspace(trials.foot(top), top * 1.01, POINTS)
    return np.r_[0, np.geomspace(trials.foot(top), top * 1.01, POINTS - 1)]


def _known_top(program: Program) -> float | None:
    """The penalty's own bound, if it has one and the loss has a steepest slope."""
    (part, *others), pieces = program.active, program.loss.pieces
    block = program.block(part.on)
    if others or pieces is None or block.name == PARAMS:
        return None
    up, down = (program.loss.weights * side.sum(axis=1) for side in (pieces.hi, -pieces.lo))
    steepest = max(up.sum(), down.sum()) if block.shared else max(up.max(), down.max())
    if steepest == np.inf:
        return None
    signs = np.sign(block.design.entries)
    return part.bound(steepest * block.sums(program.panel.weights * signs), block.levels)


class _Trials:
    """Fits at trial multiples, which trace the fitted values' journey away from the free fit."""

    def __init__(self, method: Method, program: Program) -> None:
        self.method, self.program = method, program
        self.wide = PARAMS in program.penalized and len(program.panel.terms) >= room(program)
        self.scale = typical_size(program.panel.y - median(program.panel.y))
        self.estimates: dict[float, Estimate] = {}

    def estimate(self, lam: float) -> Estimate:
        if lam not in self.estimates:
            assert self.method.penalty is not None
            start = next(reversed(self.estimates.values()), None)
            trial = self.method.replace(penalty=self.method.penalty * lam, start=start)
            self.estimates[lam] = trial(self.program.panel)
        return self.estimates[lam]

    def residuals(self, lam: float) -> Array:
        """With wild ones pulled in. A wide model's free fit is exact, and is never run."""
        if not lam and self.wide:
            return np.zeros((len(self.program.panel.y), 1))
        limit = RESIDUAL_CAP * self.scale
        return self.estimate(lam).residuals(self.program.panel).clip(-limit, limit)

    def distance(self, low: float, high: float) -> float:
        """How far the fitted values move between two multiples."""
        return float(np.abs(self.residuals(high) - self.residuals(low)).mean())

    def loss(self, lam: float) -> float:
        return self.program.loss.value(self.residuals(lam), self.program.panel.weights)

    def settled(self, lam: float) -> bool:
        """Whether the journey has begun, and has at most its last 1% to go."""
        journey, noise = self.distance(0, 16 * lam), self.estimate(16 * lam).tolerance
        return journey > noise and self.distance(lam, 16 * lam) <= journey / 100 + noise

    def plateau(self) -> float:
        """The least multiple, to a factor of two, at which the fit has settled."""
        lam = self.guess()
        if self.settled(lam):
            for _ in range(12):
                if not self.settled(lam / 2):
                    break
                lam /= 2
            return lam
        for doubled in lam * 2.0 ** np.arange(1, 25):
            if self.settled(doubled):
                return float(doubled)
        return lam if self.distance(0, doubled) <= self.estimate(doubled).tolerance else doubled

    def foot(self, top: float) -> float:
        """The multiple, to a factor of two, below which the loss is as good as the free fit's.

        In a wide model, it is where the slopes in use are well on their way to an exact fit.
        """
        free, journey = self.loss(0), self.loss(top) - self.loss(0)
        for lam in top / 2.0 ** np.arange(3, 24):
            allowed = min(journey, abs(free)) / 500
            if self.wide:  # a sparse fit slows as it fills up, and a dense one can afford to go on
                used = self.estimate(lam).params.any(axis=1).sum() / room(self.program)
                allowed = journey * np.select([used < 0.5, used <= 1], [0, 1 / 20], 1 / 500)
            if self.loss(lam) - free <= allowed + 1e-8 * self.loss(top):
                break
        return float(lam)

    def guess(self) -> float:
        """Where the penalty on the free fit is as large as the loss, which follows y's units."""
        program, panel, scale = self.program, self.program.panel, self.scale
        if self.wide:  # slopes that, between them, explain about as much as there is
            values = {name: np.full(shape, scale) for name, shape in program.layout.shapes.items()}
            slopes = values[PARAMS][int(panel.source.intercept) :]
            signs = (-1) ** np.arange(len(slopes))
            slopes *= (signs / scales.spreads(program.blocks[0]) / np.sqrt(len(slopes)))[:, None]
        else:
            free = self.estimate(0)
            values = {PARAMS: free.params, **free.blocks}
        cost = abs(sum(program.evaluate(part, values) for part in program.active))
        size = program.loss.value(np.full((len(panel.y), 1), scale), panel.weights)
        return size / cost if 0 < cost < np.inf and size > 0 else 1.0
