"""A killed run resumes to the same numbers, and a stale checkpoint is refused."""

import json
import shutil
from pathlib import Path

import pytest
from pandas.testing import assert_frame_equal

import pqr_cvx as pq
from pqr_cvx.simulate import Design, run

SMALL = Design(n=8, T=3)


class Counted:
    """Least squares, which counts its calls, fails on some samples, and can be interrupted."""

    def __init__(self, interrupt_at=None):
        self.calls, self.interrupt_at = 0, interrupt_at

    def __call__(self, data):
        self.calls += 1
        if self.calls == self.interrupt_at:
            raise KeyboardInterrupt
        if data.y.mean() > 0.2:
            raise ValueError("unlucky")
        return pq.PooledLS("y ~ x", data).fit().asymptotic()


@pytest.mark.filterwarnings("ignore::pqr_cvx.PqrWarning")
def test_an_interrupted_run_resumes_where_it_stopped(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run(SMALL, {"LS": Counted(interrupt_at=45)}, reps=50, checkpoint=tmp_path)
    counted, whole = Counted(), run(SMALL, {"LS": Counted()}, reps=50)
    resumed = run(SMALL, {"LS": counted}, reps=50, checkpoint=tmp_path)
    assert counted.calls == 10 + 1  # the last batch, and one saved replication as a check
    assert_frame_equal(resumed.draws, whole.draws, check_exact=True)
    assert_frame_equal(resumed.failures, whole.failures)
    assert len(whole.failures) > 0


def test_more_replications_extend_a_checkpoint(tmp_path):
    run(SMALL, {"Ridge": pq.L2()}, reps=25, checkpoint=tmp_path)
    longer = run(SMALL, {"Ridge": pq.L2()}, reps=30, checkpoint=tmp_path)
    assert_frame_equal(
        longer.draws, run(SMALL, {"Ridge": pq.L2()}, reps=30).draws, check_exact=True
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "made with seed = 0"),
        ({"designs": Design(n=8, T=4)}, "made with designs"),
        ({"estimators": {"Other": pq.L2()}}, "made with estimators"),
        ({"estimators": {"Ridge": pq.L2(1.1)}}, "an estimator changed"),
    ],
)
def test_another_simulation_is_refused(tmp_path, change, message):
    settings = {
        "designs": SMALL,
        "estimators": {"Ridge": pq.L2()},
        "reps": 2,
        "checkpoint": tmp_path,
    }
    run(**settings)
    with pytest.raises(pq.CheckpointError, match=message):
        run(**settings | change)


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(Path(__file__).with_name("checkpoint_v1"), tmp_path / "copy")


@pytest.mark.filterwarnings("ignore::pqr_cvx.PqrWarning")
def test_a_stored_version_1_checkpoint_still_opens(stored):
    counted = Counted()
    study = run(SMALL, {"LS": counted}, reps=6, checkpoint=stored)
    fresh = run(SMALL, {"LS": Counted()}, reps=6)
    assert counted.calls == 1
    assert_frame_equal(study.draws, fresh.draws)
    assert_frame_equal(study.failures, fresh.failures)


@pytest.mark.parametrize("name", ["settings.json", "design0-reps0-6.json"])
def test_another_format_or_a_damaged_file_is_refused(stored, name):
    text = (stored / name).read_text()
    newer = json.dumps(json.loads(text) | {"version": 2})
    for content, message in (
        (newer, "has format 2, not 1"),
        (text[:40], "is damaged"),
        ("[]", "is damaged"),
    ):
        (stored / name).write_text(content)
        with pytest.raises(pq.CheckpointError, match=message):
            run(SMALL, {"LS": Counted()}, reps=6, checkpoint=stored)
