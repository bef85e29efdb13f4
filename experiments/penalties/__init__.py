"""Which penalty wins: on the effects, under four distributions of them, and on the slopes."""

import warnings

from pqr_cvx.experiments.penalties import effects, slopes
from pqr_cvx.experiments.study import Study


def run(study: Study) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The choice is at the edge")
        blocks = [*effects.blocks(study), *slopes.blocks(study)]
    study.save_report("Which penalty wins", blocks, digits=3)
