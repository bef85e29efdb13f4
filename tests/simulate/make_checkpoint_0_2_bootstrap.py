"""Made ``checkpoint_0_2_bootstrap``, when run by release 0.2.0. Do not run it again."""

from pathlib import Path

import pqr_cvx as pq

DESIGN = pq.simulate.Design(n=12, rho=0.5)
ESTIMATORS = {"Ridge": lambda data: pq.PanelQR("y ~ x", data, "id").fit(pq.L2(1)).bootstrap(19)}

if __name__ == "__main__":
    assert pq.__version__ == "0.2.0"
    folder = Path(__file__).with_name("checkpoint_0_2_bootstrap")
    study = pq.simulate.run(DESIGN, ESTIMATORS, 3, checkpoint=folder)
    study.draws.to_csv(folder / "draws.csv", index=False)
