"""An estimator as inference and tuning see it: a specification, and a map from data to estimate."""

import copy
import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from pqr_cvx.arrays import Array
from pqr_cvx.data.panel import Panel
from pqr_cvx.errors import DataError
from pqr_cvx.fitting.estimate import Estimate, origins
from pqr_cvx.identification.null_space import NullSpace
from pqr_cvx.model import blocks
from pqr_cvx.model.expressions import ParameterValues
from pqr_cvx.model.losses import Loss
from pqr_cvx.model.penalties import Penalty
from pqr_cvx.model.program import Constraints, Program


@dataclass(frozen=True, eq=False)
class Specification:
    """Everything that defines a fit, apart from the data."""

    # The model.
    name: str
    loss: Loss  # with its quantiles, which label the estimate's columns
    sharing: Mapping[str, bool]  # each block of effects, and whether the quantiles share it
    penalty: Penalty | None = None
    constraints: Constraints | None = None
    parameters: ParameterValues | None = None  # the values of any cp.Parameter when it was fitted
    centred: tuple[int, ...] = ()  # the terms normalised to Σ_k w_k β_k = 0

    # How it is computed.
    solver: str = "auto"
    start: Estimate | None = None  # a warm start, which never changes the optimal value
    prefer: str = "threads"  # joblib's hint for repeated fits: "processes" if they run in Python

    # How it is reported.
    conditional: bool = True  # whether x'β plus the effects estimates a quantile of y given x
    location_shift: bool = False  # whether an individual's effect is assumed not to vary with τ
    grouped: str | None = None  # the block whose levels are sorted into groups
    selection_note: str = ""  # how the penalty was chosen, if it was
    draws_note: str = ""  # what the bootstrap's draws repeat or hold fixed


class Refits(NamedTuple):
    """The reported coefficients, by term, quantile and draw. Only those ``done`` may be used."""

    params: Array
    done: Array  # by draw: whether the batch gave a certified and verified fit


Refitter = Callable[[Array], Refits]  # its argument holds the bootstrap weights, by row and draw


class Method(ABC):
    """All the steps from a panel to an estimate, so that a resample can repeat each of them.

    The estimators are methods. So are the jackknife and the choice of λ, which wrap another.
    """

    spec: Specification
    small_sample = False  # whether errors from ``influence`` take G / (G - 1) × (N - 1) / (N - K)

    @abstractmethod
    def estimate(self, panel: Panel) -> Estimate:
        """The estimate on these data: the sample, or a resample of it."""

    def program(self, panel: Panel) -> Program:
        """The model as a convex program, whether or not the estimate comes from solving it."""
        spec = self.spec
        declared = blocks.make_blocks(panel, spec.sharing)
        parameters = spec.parameters or ParameterValues()
        return Program(spec.loss, declared, spec.penalty, spec.constraints, parameters)

    @property
    def solves_one_program(self) -> bool:
        """Whether the estimate is simply the optimum of ``program(panel)``."""
        return False

    @property
    def weights_are_copies(self) -> bool:
        """Whether its steps treat a weight of 2 on an individual as they would two copies."""
        return False

    @property
    def can_batch(self) -> bool:
        """Whether ``estimate`` is ``convex.minimise`` and nothing more: see ``fitting.batch``."""
        return False

    def refitter(self, panel: Panel) -> Refitter | None:
        """A function that fits many reweightings of this panel as a batch, or None."""
        return None

    def replace(self, **changes: Any) -> Self:
        """A copy with these fields of the specification changed."""
        other = copy.copy(self)
        other.spec = dataclasses.replace(self.spec, **changes)
        return other

    def influence(self, panel: Panel, estimate: Estimate) -> Array | None:
        """The influence function, by row, term and quantile, if the estimator has one.

        Its sum over the rows is about the estimate's error. ``asymptotic()`` makes robust and
        clustered standard errors from it.
        """
        return None

    def jackknifed(
        self, whole: Estimate, halves: Sequence[Estimate], extrapolate: Callable[..., Array]
    ) -> Estimate:
        """The estimate less its bias, where ``extrapolate(b, b₁, b₂)`` corrects any array."""
        params = extrapolate(*(estimate.reported for estimate in (whole, *halves)))
        return dataclasses.replace(whole, params=params)

    def facts(self, panel: Panel, estimate: Estimate) -> dict[str, str]:
        """Further lines for the header of a summary, by label."""
        return {}

    def notes(self, panel: Panel, estimate: Estimate) -> list[str]:
        """Further notes to print below a summary."""
        return []

    def __call__(self, panel: Panel) -> Estimate:
        """Run ``estimate``, validate its output, and mark the terms that are not identified."""
        estimate, name = self.estimate(panel), self.spec.name
        if not isinstance(estimate, Estimate):
            kind = type(estimate).__name__
            raise DataError(f"{name}'s estimate() must return pq.Estimate(params), not {kind}.")
        estimate = estimate.on(panel)
        if self.solves_one_program:  # the solve has marked them
            return estimate
        program = self.program(panel)
        _check_shapes(name, estimate, program)
        unidentified = NullSpace(program).unidentified(self.spec.centred) | estimate.unreported
        return dataclasses.replace(estimate, unidentified=unidentified)


def _check_shapes(name: str, estimate: Estimate, program: Program) -> None:
    terms, quantiles = program.layout.shapes[blocks.PARAMS]
    if estimate.params.shape != (terms, quantiles):
        raise DataError(
            f"{name} returned params of shape {estimate.params.shape}. They must be {terms} terms "
            f"by {quantiles} quantiles, in the order of panel.terms, with NaN for any not "
            "estimated."
        )
    shape = (len(program.panel.y), quantiles)
    if estimate.own_fit is not None and estimate.own_fit.shape != shape:
        raise DataError(
            f"{name}'s fitted values must be {shape[0]:,} rows by {shape[1]} quantiles."
        )
    sizes = {block: len(levels) for block, levels in origins(program.panel).items()}
    for block, values in estimate.blocks.items():
        if block not in sizes:
            raise DataError(f"{name} returned the block {block!r}. The model has {[*sizes]}.")
        if np.shape(values) not in ((sizes[block],), (sizes[block], quantiles)):
            raise DataError(f"{name}'s block {block!r} must have {sizes[block]:,} rows.")
