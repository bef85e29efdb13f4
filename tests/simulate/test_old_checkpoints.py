"""Checkpoints made by release 0.1.0 (format 1) and 0.2.0 (format 2) open whole, and resume."""

import json
import platform
import runpy
import shutil
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

import pqr_cvx as pq
from pqr_cvx.simulate import Design, load, run

HERE = Path(__file__).parent
MADE = runpy.run_path(str(HERE / "make_checkpoint_0_1.py"))
MADE_0_2 = runpy.run_path(str(HERE / "make_checkpoint_0_2.py"))
CONVENTIONAL = ["conventional_low", "conventional_high"]
pytestmark = pytest.mark.filterwarnings("ignore:.*fits failed")


def unlucky(data):
    if data.y.mean() > 0.2:
        raise ValueError("unlucky")
    return pq.PooledLS("y ~ x", data).fit().asymptotic()


def without_conventional(study, saved):
    """Its draws, less the intervals that an earlier format did not store in the ``saved`` rows."""
    draws = study.draws.copy()
    draws.loc[draws.eval(saved), CONVENTIONAL] = np.nan
    return draws


@pytest.mark.parametrize("reps", [4, 6, 22])
def test_a_study_whose_numbers_still_hold_opens_and_resumes(tmp_path, reps):
    folder = shutil.copytree(HERE / "checkpoint_v1", tmp_path / "copy")
    fresh = run(Design(n=8, T=3), {"LS": unlucky}, reps)
    for _ in range(2):
        study = run(Design(n=8, T=3), {"LS": unlucky}, reps, checkpoint=folder)
        assert_frame_equal(study.draws, without_conventional(fresh, "rep < 6"))
        assert_frame_equal(study.failures, fresh.failures)
    assert load(folder).settings["reps"] == max(reps, 6)


@pytest.fixture
def stored(tmp_path):
    """A study with bootstrap errors, which today's bootstrap does not repeat."""
    return shutil.copytree(HERE / "checkpoint_0_1", tmp_path / "copy")


def resumed(folder, reps=24):
    return run(MADE["DESIGNS"], MADE["ESTIMATORS"], reps, seed=3, checkpoint=folder)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def assert_is_the_stored_study(study, folder):
    """Each CSV file holds a frame of the study, as the release that made it returned it."""
    for path in folder.glob("*.csv"):
        # Python's own float() is the one reader that recovers every digit.
        numbers = pd.read_csv(path).select_dtypes(float).columns
        exact = dict.fromkeys(numbers, lambda text: float(text or "nan"))
        theirs = pd.read_csv(path, converters=exact)
        if path.stem == "draws":
            theirs[CONVENTIONAL] = np.nan
        assert_frame_equal(getattr(study, path.stem), theirs, check_exact=True)


def test_a_finished_study_comes_back_exactly_as_stored(stored):
    before = contents(stored)
    with pytest.warns(pq.PqrWarning, match=r"as it was saved, with .*pqr_cvx 0\.1\.0"):
        rerun = resumed(stored)
    with warnings.catch_warnings(action="error"):
        loaded = load(stored)
    for study in (rerun, loaded):
        assert_is_the_stored_study(study, stored)
        assert study.settings["versions"]["pqr_cvx"] == "0.1.0"
        assert study.table("coverage", quantile=0.25).Bootstrap.between(0.5, 1).all()
    assert contents(stored) == before


def test_an_unfinished_study_names_its_release_and_the_way_to_read_it(stored):
    (stored / "design1-reps20-24.json").unlink()
    before = contents(stored)
    with pytest.raises(pq.CheckpointError, match=r"pqr_cvx 0\.1\.0.*simulate\.load"):
        resumed(stored)
    with pytest.warns(pq.PqrWarning, match="unfinished"):
        assert load(stored).draws.groupby("design").rep.max().tolist() == [23, 21]
    assert contents(stored) == before


@pytest.mark.parametrize(
    "change",
    [
        lambda records: None,
        lambda records: records[:-6],
        lambda records: records[:3] + records[4:],  # one quantile of one fit
        lambda records: [record[:-1] for record in records],
        lambda records: [[record[0] - 20, *record[1:]] for record in records],
    ],
)
def test_a_damaged_batch_is_named(stored, change):
    path = stored / "design1-reps20-24.json"
    records = change(json.loads(path.read_text())["records"])
    path.write_text(json.dumps({"version": 1} | ({"records": records} if records else {})))
    with pytest.raises(pq.CheckpointError, match=path.name):
        load(stored)


def test_a_batch_copied_from_another_design_is_named(stored):
    shutil.copy(stored / "design0-reps20-24.json", stored / "design1-reps20-24.json")
    with pytest.raises(pq.CheckpointError, match=r"design1-reps20-24\.json has the same records"):
        resumed(stored)


def test_absent_measures_are_lost_only_if_the_estimator_gives_them(stored):
    path = stored / "design1-reps20-24.json"
    records = json.loads(path.read_text())["records"]
    path.write_text(json.dumps({"version": 1, "records": records[:-3]}))
    with pytest.raises(pq.CheckpointError, match=f"{path.name} is incomplete at replication 23"):
        resumed(stored)
    with pytest.warns(pq.PqrWarning, match=path.name):
        loaded = load(stored)
    estimators = MADE["ESTIMATORS"] | {"Measures": lambda data: {}}
    with pytest.warns(pq.PqrWarning, match="as it was saved"):
        rerun = run(MADE["DESIGNS"], estimators, 24, seed=3, checkpoint=stored)
    assert_frame_equal(rerun.draws, loaded.draws)


@pytest.fixture
def format_2(tmp_path):
    return shutil.copytree(HERE / "checkpoint_0_2", tmp_path / "copy")


def study_0_2(reps, checkpoint=None, **changed):
    estimators = MADE_0_2["ESTIMATORS"] | changed
    return run(MADE_0_2["DESIGNS"], estimators, reps, seed=3, checkpoint=checkpoint)


def test_format_2_opens_whole(format_2):
    with warnings.catch_warnings(action="error"):
        loaded = load(format_2)
    assert len(loaded.failures) > 0 and len(loaded.scores) > 0
    assert loaded.settings["versions"]["pqr_cvx"] == "0.2.0"
    assert_is_the_stored_study(loaded, format_2)
    assert_is_the_stored_study(study_0_2(24, format_2), format_2)


def test_format_2_resumes_and_extends_to_the_numbers_of_a_fresh_run(format_2):
    (format_2 / "design1-reps20-24.json").unlink()
    resumed, fresh = study_0_2(42, format_2), study_0_2(42)
    saved = "rep < 22 or (rep < 24 and design == 'sparse')"
    assert_frame_equal(resumed.draws, without_conventional(fresh, saved), atol=1e-6)
    for part in ("failures", "scores"):
        assert_frame_equal(getattr(resumed, part), getattr(fresh, part), atol=1e-6)
    assert json.loads((format_2 / "design0-reps20-40.json").read_text())["version"] == 3
    shutil.copy(HERE / "checkpoint_0_2" / "design0-reps0-20.json", format_2)  # so it holds both
    for reopened in (load(format_2), study_0_2(42, format_2)):
        assert_frame_equal(reopened.draws, resumed.draws, check_exact=True)
    counts = resumed.summary().query("estimator == 'Within'")
    assert counts.conventional_intervals.between(1, counts.intervals - 1).all()


def test_format_2_intervals_are_never_mixed_with_bias_aware_ones(tmp_path):
    made = runpy.run_path(str(HERE / "make_checkpoint_0_2_bootstrap.py"))
    folder = shutil.copytree(HERE / "checkpoint_0_2_bootstrap", tmp_path / "copy")
    before = contents(folder)
    with pytest.warns(pq.PqrWarning, match=r"as it was saved, with .*pqr_cvx 0\.2\.0"):
        study = run(made["DESIGN"], made["ESTIMATORS"], 3, checkpoint=folder)
    assert_is_the_stored_study(study, folder)
    assert study.table("intervals").Ridge.item() == 3
    assert study.table("conventional_coverage").Ridge.isna().all()
    with pytest.raises(pq.CheckpointError, match=r"pqr_cvx 0\.2\.0.*simulate\.load"):
        run(made["DESIGN"], made["ESTIMATORS"], 4, checkpoint=folder)
    assert contents(folder) == before


@pytest.mark.skipif(not platform.python_version().startswith("3.11."), reason="other bytecode")
def test_format_2_is_not_replayed_past_its_first_batches(format_2, monkeypatch):
    """A user's function has the fingerprint that 0.2.0 saved. A bare penalty's has changed."""
    draws = load(format_2).draws
    fitted = []

    def counted(fit):
        return lambda model, *penalty: fitted.append(type(model)) or fit(model, *penalty)

    for model in (pq.PanelLS, pq.PanelQR):
        monkeypatch.setattr(model, "fit", counted(model.fit))
    study_0_2(24, format_2)
    assert fitted.count(pq.PanelLS) == len(draws.query("estimator == 'Within' and rep < 20"))
    assert fitted.count(pq.PanelQR) == 2 * 24
    assert_is_the_stored_study(load(format_2), format_2)

    fitted.clear()
    before = contents(format_2)
    study_0_2(24, format_2)
    assert len(fitted) == 2 * 2  # one replication of each design, by each of the two
    assert contents(format_2) == before


def test_format_2_with_numbers_that_an_upgrade_changed_is_read_but_not_continued(format_2):
    settings = format_2 / "settings.json"
    settings.write_text(settings.read_text().replace('"0.2.0"', '"0.1.9"'))
    before = contents(format_2)
    with pytest.warns(pq.PqrWarning, match=r"as it was saved, with .*pqr_cvx 0\.1\.9"):
        assert_is_the_stored_study(study_0_2(24, format_2, Ridge=pq.L2(0.6)), format_2)
    with pytest.raises(pq.CheckpointError, match=r"pqr_cvx 0\.1\.9.*simulate\.load"):
        study_0_2(25, format_2, Ridge=pq.L2(0.6))
    assert contents(format_2) == before
