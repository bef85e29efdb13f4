"""Made ``checkpoint_0_1`` and its CSV files, when run by release 0.1.0. Do not run it again."""

from pathlib import Path

import pqr_cvx as pq

DESIGNS = {"location": pq.simulate.Design(n=12), "scale": pq.simulate.Design(n=12, model="scale")}


def bootstrapped(data):
    if data.y.mean() > 0.5:
        raise ValueError("unlucky")
    model = pq.PanelQR("y ~ x", data, "id", quantiles=[0.25, 0.75])
    return model.fit(pq.L1(0.5)).bootstrap(19, seed=1)


def measures(data):
    return {"mean": data.y.mean(), "unknown": float("nan"), "endless": float("inf")}


ESTIMATORS = {"Bootstrap": bootstrapped, "Ridge": pq.L2(0.5), "Measures": measures}

if __name__ == "__main__":
    assert pq.__version__ == "0.1.0"
    folder = Path(__file__).with_name("checkpoint_0_1")
    for reps in (22, 24):  # an extended study leaves its shorter batches behind
        study = pq.simulate.run(DESIGNS, ESTIMATORS, reps, seed=3, checkpoint=folder)
    study.draws.to_csv(folder / "draws.csv", index=False)
    study.failures.to_csv(folder / "failures.csv", index=False)
