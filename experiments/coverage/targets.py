"""The project's targets for its default inference, beside what the sections measured."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from pqr_cvx.experiments.coverage import hypotheses
from pqr_cvx.experiments.coverage.cases import DEFAULT, REPLICATIONS

MOST_REJECTIONS = 8  # in %


def table(frames: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    cost, tests = frames["cost"], frames["hypotheses"].set_index("Test")[DEFAULT]
    short = cost["n/T"] > 10
    power = tests[hypotheses.JOINT_POWER] / tests[hypotheses.SINGLE_POWER]
    rows = [
        ("Rejections of a true null at 5%", f"At most {MOST_REJECTIONS}%", _rejections(frames)),
        ("Length over the conventional, if n/T ≤ 10", "At most 1.3", _range(cost.Length[~short])),
        ("The same in shorter panels", "At most 1.8", _range(cost.Length[short])),
        ("Time over a conventional bootstrap's", "At most 2.5", _range(cost.Time)),
        ("Power of equal slopes over the best contrast's", "At least 0.75", f"{power:.2f}"),
    ]
    return pd.DataFrame(rows, columns=["Measure", "Target", "Measured"])


def _range(values: pd.Series) -> str:
    return f"{values.min():.2f} to {values.max():.2f}"


def _rejections(frames: Mapping[str, pd.DataFrame]) -> str:
    """How many rows pass the target, and which do so by over two Monte Carlo errors."""
    rows = pd.concat([frame for frame in frames.values() if DEFAULT in frame], ignore_index=True)
    rows = rows[rows.Null != "false"].dropna(subset=DEFAULT)
    error = np.sqrt(MOST_REJECTIONS * (100 - MOST_REJECTIONS) / REPLICATIONS)
    beyond = rows[rows[DEFAULT] > MOST_REJECTIONS + 2 * error]
    what = beyond.Term.fillna(beyond.Test)
    named = [
        f"{c}: {w} ({r:.1f}%)" for c, w, r in zip(beyond.Case, what, beyond[DEFAULT], strict=True)
    ]
    return (
        f"Met in {(rows[DEFAULT] <= MOST_REJECTIONS).sum()} of {len(rows)} rows. Over it by more "
        f"than two Monte Carlo errors: {'; '.join(named) or 'none'}"
    )
