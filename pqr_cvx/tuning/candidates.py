"""The penalties to choose among, and how they lie in relation to one another."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pqr_cvx.arrays import Array
from pqr_cvx.errors import PenaltyError
from pqr_cvx.model.penalties import Penalty, Sum
from pqr_cvx.model.penalties.base import alike, with_lam

TIE = 1e-7  # criteria that agree to this relative precision differ only by the solver's noise


class Place(NamedTuple):
    """A candidate's family, and its tuning parameters within that family."""

    family: str
    numbers: tuple[float, ...]


@dataclass(frozen=True, eq=False)
class Candidates:
    """Penalties by key. None stands for no penalty."""

    keys: list[Hashable]
    penalties: list[Penalty | None]
    places: list[Place]
    whole: Penalty | None  # each distinct term once: all that any candidate holds
    multiples: bool = False  # whether the keys are increasing multiples of ``whole``
    complete: bool = False  # whether the fit stops changing at the last of them

    @classmethod
    def along(cls, penalty: Penalty, lams: Array, complete: bool) -> "Candidates":
        keys = np.unique(lams).tolist()
        places = [Place("", (lam,)) for lam in keys]
        penalties: list[Penalty | None] = [penalty * lam for lam in keys]
        return cls(keys, penalties, places, penalty, multiples=True, complete=complete)

    @classmethod
    def listed(cls, stated: Any) -> "Candidates":
        """From a dict, or from a list, whose keys are positions."""
        keyed = isinstance(stated, Mapping | pd.Series)
        pairs = dict(stated) if keyed else {}
        if not keyed and isinstance(stated, Iterable) and not isinstance(stated, str):
            pairs = dict(enumerate(stated))
        wrong = [value for value in pairs.values() if not isinstance(value, Penalty | None)]
        if wrong or not pairs:
            raise PenaltyError(
                "Expected a penalty such as pq.L1(), or a dict or list of penalties to choose "
                f"among, not {wrong[0] if wrong else stated!r}."
            )
        places = [_place(key if keyed else None, penalty) for key, penalty in pairs.items()]
        terms: list[Penalty] = []
        for part in (part for penalty in pairs.values() if penalty for part in penalty.parts):
            if not any(alike(part, term) for term in terms):
                terms.append(with_lam(part, part.lam or 1.0))
        return cls([*pairs], [*pairs.values()], places, Sum(terms=(*terms,)) if terms else None)

    @property
    def order(self) -> Array:
        """The order to fit them in. Along λ the simplest fit leads, as it makes the best start."""
        return np.arange(len(self.keys))[:: -1 if self.multiples else 1]

    def labelled(self, columns: Mapping[str, Array]) -> pd.DataFrame:
        """A rule's columns by key."""
        if self.multiples:
            return pd.DataFrame(columns, pd.Index(self.keys, name="lam"))
        shown = [repr(penalty) for penalty in self.penalties]
        return pd.DataFrame({**columns, "penalty": shown}, pd.Index(self.keys))

    def least(self, criterion: Array) -> int:
        """The first candidate that no other beats."""
        best = np.nanmin(criterion)
        return int(np.argmax(criterion <= best + TIE * abs(best)))

    def edge(self, chosen: int) -> str | None:
        """Which end of its family's range a candidate lies at, if any. Zero is no edge."""
        if self.complete and chosen == len(self.keys) - 1:
            return None
        family, numbers = self.places[chosen]
        kin = [
            p.numbers for p in self.places if p.family == family and len(p.numbers) == len(numbers)
        ]
        for own, tried in zip(numbers, np.transpose(kin), strict=True):
            if own and np.ptp(tried) and own in (tried.min(), tried.max()):
                return f"{own:.4g} is the {'largest' if own == tried.max() else 'smallest'} value"
        return None


def _place(key: Hashable, penalty: Penalty | None) -> Place:
    """From the numbers in the key if there are any, and otherwise from the penalty's own λs."""
    entries = key if isinstance(key, tuple) else (key,)
    numbers = [x for x in entries if isinstance(x, Real) and not isinstance(x, bool)]
    if numbers:
        words = [str(x) for x in entries if not any(x is number for number in numbers)]
        return Place(", ".join(words), tuple(map(float, numbers)))
    if penalty is None:
        return Place("No penalty", ())
    names = [repr(with_lam(part, 1)).replace("(1", "(λ", 1) for part in penalty.parts]
    return Place(" + ".join(names), tuple(float(part.lam) for part in penalty.parts))
