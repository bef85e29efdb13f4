"""The default grid of λ: geometric, from λ_min to λ_max.

Past λ_max the fit stops changing, and below λ_min it is about the unpenalized fit. The lasso on
effects has λ_max in closed form. For any other penalty, we find both ends by trial fits.
"""

import numpy as np

from pqr_cvx import validation
from pqr_cvx.arrays import Array, median, typical_size
from pqr_cvx.data.panel import Panel
from pqr_cvx.errors import PenaltyError
from pqr_cvx.fitting import robust_scale
from pqr_cvx.fitting.estimate import Estimate
from pqr_cvx.fitting.method import Method
from pqr_cvx.model.blocks import PARAMS
from pqr_cvx.model.program import Program
from pqr_cvx.tolerances import SOLVER, TIE
from pqr_cvx.tuning.criteria import residual_df, winsorised

POINTS = 25
LASSO_RANGE = 200  # λ_max / λ_min, where λ_max has a closed form
MARGIN = 1.01  # the grid ends just past λ_max, at which the optimum is not unique
STEPS = 24  # the most doublings or halvings of λ in a search
NEGLIGIBLE = 1 / 500  # the share of the loss that the penalty may add at λ_min


def checked_lams(lams: object) -> Array:
    """A user's own grid."""
    values = validation.numbers("lams", lams)
    if values.min() < 0:
        raise PenaltyError(f"λ cannot be negative, and lams holds {values.min():g}.")
    return values


def default_grid(method: Method, panel: Panel) -> Array:
    """Multiples of the method's penalty. Zero is among them, unless that fit would be exact."""
    program = method.program(panel)
    if lam_max := _closed_form_lambda_max(program):
        lam_min = lam_max / LASSO_RANGE
    else:
        search = _Search(method, program)
        lam_max = search.lambda_max()
        lam_min = search.lambda_min(lam_max)
        if search.high_dimensional:
            return np.geomspace(lam_min, MARGIN * lam_max, POINTS)
    return np.r_[0, np.geomspace(lam_min, MARGIN * lam_max, POINTS - 1)]


def _closed_form_lambda_max(program: Program) -> float | None:
    """The penalty's own bound, from the steepest slope that the loss can have in each effect."""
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


class _Search:
    """The search for λ_min and λ_max, each to a factor of two, with its trial fits cached."""

    def __init__(self, method: Method, program: Program) -> None:
        self.method, self.program, self.panel = method, program, program.panel
        many_terms = len(self.panel.terms) >= residual_df(program)
        self.high_dimensional = many_terms and PARAMS in program.penalized
        self.scale = typical_size(self.panel.y - median(self.panel.y))
        self.fits: dict[float, Estimate] = {}

    def lambda_max(self) -> float:
        """The least λ at which the path has ended."""
        lam = self._first_trial()
        if self._has_ended(lam):
            for _ in range(STEPS):
                if not self._has_ended(lam / 2):
                    break
                lam /= 2
            return lam
        for larger in lam * 2.0 ** np.arange(1, STEPS + 1):
            if self._has_ended(larger):
                return float(larger)
        penalty_is_idle = self._distance(0, larger) <= self._fit(larger).tolerance
        return lam if penalty_is_idle else larger

    def lambda_min(self, lam_max: float) -> float:
        """The largest λ below λ_max / 4 whose loss is about that of the unpenalized fit."""
        least, most = self._loss(0), self._loss(lam_max)
        for lam in lam_max / 2.0 ** np.arange(3, STEPS):
            if self.high_dimensional:
                allowed = (most - least) * self._allowance(lam)
            else:
                allowed = min(most - least, abs(least)) * NEGLIGIBLE
            if self._loss(lam) - least <= allowed + TIE / 10 * most:
                break
        return float(lam)

    def _allowance(self, lam: float) -> float:
        """In high dimensions, the share of the loss at λ_max that may be left at λ_min.

        A sparse fit goes on until its slopes use half of the residual degrees of freedom, and stops
        soon after, since such fits are slow. A dense one, such as ridge, can afford to go on.
        """
        used = self._fit(lam).params.any(axis=1).sum() / residual_df(self.program)
        if used < 1 / 2:
            return 0
        return 1 / 20 if used <= 1 else NEGLIGIBLE

    def _has_ended(self, lam: float) -> bool:
        """Whether the penalty matters, and this λ's fit is as good as the one at 16 λ.

        Either the fitted values are within 1% of their whole movement from λ = 0, or the two have
        one loss. They are then both optimal at 16 λ, however far apart a flat optimum leaves them.
        """
        far = 16 * lam
        movement, tolerance = self._distance(0, far), self._fit(far).tolerance
        if movement > tolerance and self._distance(lam, far) <= movement / 100 + tolerance:
            return True
        rise = self._loss(far) - self._loss(0)
        penalty_matters = rise > SOLVER * abs(self._loss(far))
        return penalty_matters and abs(self._loss(far) - self._loss(lam)) <= SOLVER * rise

    def _first_trial(self) -> float:
        """The λ that makes the unpenalized fit's penalty as large as a typical loss.

        It follows the units of y, and so the whole grid does.
        """
        program, panel, scale = self.program, self.panel, self.scale
        if self.high_dimensional:  # for lack of that fit, slopes that together explain y's scale
            values = {name: np.full(shape, scale) for name, shape in program.layout.shapes.items()}
            slopes = values[PARAMS][int(panel.source.intercept) :]
            signs = (-1) ** np.arange(len(slopes))
            sd = robust_scale.regressor_sd(program.blocks[0])[int(panel.source.intercept) :]
            slopes *= (signs / sd / np.sqrt(len(slopes)))[:, None]
        else:
            values = {PARAMS: self._fit(0).params, **self._fit(0).blocks}
        penalty = abs(sum(program.penalty_at(part, values) for part in program.active))
        loss = program.loss.value(np.full((len(panel.y), 1), scale), panel.weights)
        return loss / penalty if 0 < penalty < np.inf and loss > 0 else 1.0

    def _fit(self, lam: float) -> Estimate:
        if lam not in self.fits:
            penalty, latest = self.program.penalty, next(reversed(self.fits.values()), None)
            assert penalty is not None
            self.fits[lam] = self.method.replace(penalty=penalty * lam, start=latest)(self.panel)
        return self.fits[lam]

    def _residuals(self, lam: float) -> Array:
        if lam == 0 and self.high_dimensional:  # that fit is exact, so there is no need to run it
            return np.zeros((len(self.panel.y), 1))
        return winsorised(self._fit(lam).residuals(self.panel), self.scale)

    def _distance(self, low: float, high: float) -> float:
        """The mean absolute change in the fitted values between two values of λ."""
        return float(np.abs(self._residuals(high) - self._residuals(low)).mean())

    def _loss(self, lam: float) -> float:
        return self.program.loss.value(self._residuals(lam), self.panel.weights)
