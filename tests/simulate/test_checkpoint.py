"""A killed run resumes to the same numbers, and a stale or damaged checkpoint is refused."""

import json
import shutil
import sys
import warnings
from types import ModuleType

import numpy as np
import pytest
from pandas.testing import assert_frame_equal

import pqr_cvx as pq
from pqr_cvx.simulate import Design, load, run

SMALL = Design(n=8, T=3)
pytestmark = pytest.mark.filterwarnings("ignore:.*fits failed")


def assert_same(one, other):
    for part in ("draws", "failures", "scores"):
        assert_frame_equal(getattr(one, part), getattr(other, part), check_exact=True)


def mean(data):
    return {"mean": data.y.mean()}


@pytest.fixture
def fits(monkeypatch):
    """Counts least-squares fits from outside the estimator. Those in ``faults`` raise."""

    class Log:
        count, faults = 0, {}

    usual = pq.PooledLS.fit

    def counted(model):
        Log.count += 1
        if Log.count in Log.faults:
            raise Log.faults[Log.count]
        return usual(model)

    monkeypatch.setattr(pq.PooledLS, "fit", counted)
    return Log


def least_squares(data):
    return pq.PooledLS("y ~ x", data).fit().asymptotic()


def test_an_interrupted_run_resumes_where_it_stopped(tmp_path, fits):
    fits.faults = {45: KeyboardInterrupt}
    with pytest.raises(KeyboardInterrupt):
        run(SMALL, {"LS": least_squares}, reps=50, checkpoint=tmp_path)
    with pytest.warns(pq.PqrWarning, match="unfinished: it has 40 of 50"):
        assert load(tmp_path).draws.rep.tolist() == list(range(40))
    resumed = run(SMALL, {"LS": least_squares}, reps=50, checkpoint=tmp_path)
    assert fits.count == 45 + 10 + 1  # the last batch, and one saved replication as a check
    assert_same(resumed, run(SMALL, {"LS": least_squares}, reps=50))
    assert_same(resumed, load(tmp_path))


def test_a_study_can_be_extended_or_read_in_part(tmp_path):
    for reps in (3, 23, 21):
        saved = run(SMALL, {"Ridge": pq.L2()}, reps=reps, checkpoint=tmp_path)
    assert_same(saved, run(SMALL, {"Ridge": pq.L2()}, reps=21))
    assert load(tmp_path).settings["reps"] == len(load(tmp_path).scores) == 23


def test_a_transient_failure_is_run_again(tmp_path, fits):
    fits.faults = {1: MemoryError, 4: MemoryError}
    assert len(run(SMALL, {"LS": least_squares}, reps=6, checkpoint=tmp_path).failures) == 2
    resumed = run(SMALL, {"LS": least_squares}, reps=6, checkpoint=tmp_path)
    assert fits.count == 6 + 1 + 2
    assert_same(resumed, run(SMALL, {"LS": least_squares}, reps=6))
    assert_same(resumed, load(tmp_path))


def test_fixing_an_estimator_fills_in_its_failures(tmp_path):
    def faulty(data):
        return mean(data) if data.y.mean() < 0 else 1 / 0

    assert len(run(SMALL, {"a": faulty}, reps=25, checkpoint=tmp_path).failures) > 0
    assert_same(run(SMALL, {"a": mean}, 25, checkpoint=tmp_path), run(SMALL, {"a": mean}, 25))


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
    same = {"designs": SMALL, "estimators": {"Ridge": pq.L2()}, "reps": 2, "checkpoint": tmp_path}
    run(**same)
    with pytest.raises(pq.CheckpointError, match=message) as caught:
        run(**same | change)
    assert "elete" not in str(caught.value)


EDITS = {
    "constant": "test = lambda d: {'r': d.y.mean() > LIMIT}",
    "global": "limit = LIMIT\ntest = lambda d: {'r': d.y.mean() > limit}",
    "default": "test = lambda d, limit=LIMIT: {'r': d.y.mean() > limit}",
    "closure": "test = (lambda limit: lambda d: {'r': d.y.mean() > limit})(LIMIT)",
    "helper": "high = lambda v: v > LIMIT\ntest = lambda d: {'r': high(d.y.mean())}",
    "array": "import numpy\nv = numpy.array([LIMIT])\ntest = lambda d: {'r': d.y.mean() > v[0]}",
    "frame": "import pandas\nv = pandas.DataFrame({'name': ['a'], 'limit': [LIMIT]})\n"
    "test = lambda d: {'r': d.y.mean() > v.limit[0]}",
    "partial": "from functools import partial\n"
    "test = partial(lambda limit, d: {'r': d.y.mean() > limit}, LIMIT)",
    "method": "class Test:\n def run(self, d): return {'r': d.y.mean() > LIMIT}\ntest = Test().run",
    "attribute": "class Test:\n def __call__(self, d): return {'r': d.y.mean() > self.limit}\n"
    "test = Test()\ntest.limit = LIMIT",
}


@pytest.mark.parametrize("where", EDITS)
def test_an_edit_is_noticed_though_it_changes_one_late_replication(tmp_path, where):
    def script(limit):
        namespace = {"__name__": "script"}
        exec(EDITS[where].replace("LIMIT", str(limit)), namespace)
        return {"test": namespace["test"]}

    means = run(SMALL, {"a": mean}, reps=30, seed=1).draws.estimate
    late = means[25]
    run(SMALL, script(late + 1e-9), reps=30, seed=1, checkpoint=tmp_path)
    run(SMALL, script(late + 2e-9), reps=30, seed=1, checkpoint=tmp_path)  # which changes nothing
    with pytest.raises(pq.CheckpointError, match=r"changed.*replication 25 in .*reps20-30"):
        run(SMALL, script(late - 1e-9), reps=30, seed=1, checkpoint=tmp_path)


def test_an_edit_to_an_imported_function_is_noticed(tmp_path, monkeypatch):
    helpers = ModuleType("helpers")
    monkeypatch.setitem(sys.modules, "helpers", helpers)
    late = run(SMALL, {"a": mean}, reps=30).draws.estimate[25]
    estimators = {"test": lambda data: {"r": helpers.is_high(data.y.mean())}}
    exec(f"def is_high(value): return value > {late + 1e-9}", vars(helpers))
    run(SMALL, estimators, reps=30, checkpoint=tmp_path)
    exec(f"def is_high(value): return value > {late - 1e-9}", vars(helpers))
    with pytest.raises(pq.CheckpointError, match="replication 25"):
        run(SMALL, estimators, reps=30, checkpoint=tmp_path)


def test_an_edit_that_changes_only_the_scores_of_the_effects_is_refused(tmp_path):
    class Mislabelled:
        truth = SMALL.truth

        def __init__(self, factor):
            self.factor = factor

        def draw(self, seed):
            return SMALL.draw(seed).assign(effect=lambda data: self.factor * data.effect)

    run(Mislabelled(5), {"Ridge": pq.L2()}, reps=2, checkpoint=tmp_path)
    with pytest.raises(pq.CheckpointError, match="different simulation"):
        run(Mislabelled(1), {"Ridge": pq.L2()}, reps=4, checkpoint=tmp_path)


def test_a_broken_environment_costs_no_results(tmp_path, fits):
    first = run(SMALL, {"LS": least_squares}, reps=3, checkpoint=tmp_path)
    fits.faults = dict.fromkeys(range(99), ImportError("no BLAS"))
    with pytest.warns(pq.PqrWarning, match="as it was saved.*ImportError: no BLAS"):
        assert_same(run(SMALL, {"LS": least_squares}, reps=3, checkpoint=tmp_path), first)
    with pytest.raises(pq.CheckpointError, match=r"ImportError: no BLAS.*simulate\.load"):
        run(SMALL, {"LS": least_squares}, reps=4, checkpoint=tmp_path)
    with warnings.catch_warnings(action="error"):
        assert_same(load(tmp_path), first)


def test_every_number_survives_as_valid_json(tmp_path):
    odd = {"odd": lambda d: {"nan": np.nan, "up": np.inf, "down": -np.inf}, "none": lambda d: {}}
    study = run(SMALL, odd, reps=1, checkpoint=tmp_path)
    for path in tmp_path.iterdir():
        json.loads(path.read_text(), parse_constant=pytest.fail)
    assert_same(load(tmp_path), study)
    assert study.draws.estimate[1:].tolist() == [np.inf, -np.inf]


def _changed(change):
    def damage(path):
        path.write_text(json.dumps(change(json.loads(path.read_text()))))

    return damage


def _from_another_study(path):
    other = path.parent.with_name("other")
    run(TWO, {"a": mean}, reps=40, seed=1, checkpoint=other)
    shutil.copy(other / path.name, path)


TWO = {"small": SMALL, "smaller": Design(n=4)}
DAMAGE = {
    "cut short": lambda path: path.write_text(path.read_text()[:90]),
    "empty": lambda path: path.write_text(""),
    "a list": lambda path: path.write_text("[]"),
    "no records": _changed(lambda saved: {"version": saved["version"]}),
    "a record lost": _changed(lambda saved: saved | {"records": saved["records"][:-1]}),
    "a digit changed": lambda path: path.write_text(path.read_text().replace("0.1", "0.2", 1)),
    "a later format": _changed(lambda saved: saved | {"version": 4}),
    "other replications": lambda path: shutil.copy(path.with_stem("design1-reps0-20"), path),
    "another design": lambda path: shutil.copy(path.with_stem("design0-reps20-40"), path),
    "another study": _from_another_study,
}


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sound")
    run(TWO, {"a": mean}, reps=40, checkpoint=folder)
    return folder


@pytest.mark.parametrize("how", DAMAGE)
def test_a_damaged_batch_is_named(sound, tmp_path, how):
    folder = shutil.copytree(sound, tmp_path / "study")
    DAMAGE[how](folder / "design1-reps20-40.json")
    for opened in (load, lambda f: run(TWO, {"a": mean}, reps=40, checkpoint=f)):
        with pytest.raises(pq.CheckpointError, match=r"design1-reps20-40\.json") as caught:
            opened(folder)
        assert "elete" not in str(caught.value)


@pytest.mark.parametrize("text", [None, "{", '{"version": 3}', '{"version": 4}'])
def test_damaged_settings_are_named(sound, tmp_path, text):
    settings = shutil.copytree(sound, tmp_path / "study") / "settings.json"
    settings.unlink() if text is None else settings.write_text(text)
    with pytest.raises(pq.CheckpointError, match=r"settings\.json"):
        load(settings.parent)


def test_loading_nothing_is_an_error_and_makes_no_folder(tmp_path):
    with pytest.raises(pq.CheckpointError, match="holds no study"):
        load(tmp_path / "typo")
    assert not (tmp_path / "typo").exists()
