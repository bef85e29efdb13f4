"""Made ``checkpoint_0_2`` and its CSV files, when run by release 0.2.0. Do not run it again."""

from pathlib import Path

import pqr_cvx as pq

DESIGNS = {
    "sparse": pq.simulate.Design(n=12, effects="sparse"),
    "scale": pq.simulate.Design(n=12, model="scale"),
}


def within(data):
    if data.y.mean() > 0.5:
        raise ValueError("unlucky")
    return pq.PanelLS("y ~ x", data, "id").fit().asymptotic("iid")


def measures(data):
    return {"mean": data.y.mean(), "unknown": float("nan"), "endless": -float("inf")}


ESTIMATORS = {"Within": within, "Ridge": pq.L2(0.5), "Measures": measures, "Empty": lambda _: {}}

if __name__ == "__main__":
    assert pq.__version__ == "0.2.0"
    folder = Path(__file__).with_name("checkpoint_0_2")
    for reps in (22, 24):  # an extended study leaves its shorter batches behind
        study = pq.simulate.run(DESIGNS, ESTIMATORS, reps, seed=3, checkpoint=folder)
    for part in ("draws", "failures", "scores"):
        getattr(study, part).to_csv(folder / f"{part}.csv", index=False)
