"""The command's options, its errors, and its ways of spreading work."""

import json
import socket
import subprocess
import sys

import pandas as pd
import pytest

from pqr_cvx.experiments import cli


def table(folder):
    return pd.read_csv(folder / "table.csv")


def test_list_names_every_study_without_importing_one():
    code = (
        "import sys; from pqr_cvx.experiments.cli import main; main(['reproduce', '--list']);"
        "assert 'pqr_cvx.experiments.wages' not in sys.modules"
    )
    out = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    names = "wages koenker penalties canay moments grouped interactive estimators coverage speed"
    assert " ".join(line.split()[0] for line in out.stdout.splitlines()) == names


def test_no_name_runs_the_headline_studies(monkeypatch):
    ran = []
    monkeypatch.setattr(cli, "_reproduce", lambda name, args: ran.append(name))
    assert cli.main(["reproduce"]) == 0
    assert ran == ["wages", "koenker"]


def test_it_says_what_it_wrote_and_records_the_seed(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / "results" / "canay"
    folder.mkdir(parents=True)
    (folder / "notes.txt").write_text("the user's own")
    assert cli.main(["reproduce", "canay", "--reps", "3", "--seed", "7", "--jobs", "1"]) == 0
    assert capsys.readouterr().out.endswith(" s: report.md, run.json, table.csv, table.tex\n")
    record = json.loads((folder / "run.json").read_text())
    assert (record["seed"], record["reps"]) == (7, 3)
    assert "cvxpy" in record["packages"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("wage", "there is no study 'wage'. Choose from wages"),
        ("wages --checkpoint saved", "--checkpoint does nothing for wages"),
        ("speed --reps 10", "--reps does nothing for speed"),
        ("speed --checkpoint saved", "--checkpoint does nothing for speed"),
        ("speed --scheduler unused", "--scheduler does nothing for speed"),
        ("canay --jobs 2 --scheduler unused", "not allowed with"),
        ("canay --reps 0", "2 or more"),
        ("canay --reps many", "expected a whole number"),
        ("canay --seed -1", "0 or more"),
        ("canay --jobs 0", "1 or more"),
        ("--list --quick", "--list runs nothing"),
    ],
)
def test_unusable_options_are_refused_before_any_work(arguments, message, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["reproduce", *arguments.split(), "--out", str(tmp_path / "out")])
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_an_unwritable_folder_is_one_line(tmp_path, capsys):
    (tmp_path / "file").touch()
    assert cli.main(["reproduce", "canay", "--out", str(tmp_path / "file")]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("pqr-cvx: error:") and "file" in line


def test_a_resumed_run_agrees_and_a_stale_one_is_refused(reproduce, tmp_path, capsys):
    saved = tmp_path / "saved"
    command = ["reproduce", "canay", "--quick", "--jobs", "1", "--checkpoint", str(saved)]
    command += ["--out", str(tmp_path)]
    assert cli.main(command) == 0
    batches = sorted(saved.rglob("design*.json"))
    assert len(batches) > 2
    for lost in batches[::2]:
        lost.unlink()
    assert cli.main(command) == 0
    pd.testing.assert_frame_equal(table(tmp_path / "canay"), table(reproduce("canay")))
    assert cli.main([*command, "--seed", "1"]) == 1
    assert "belongs to a different simulation" in capsys.readouterr().err.splitlines()[-1]


def test_two_processes_give_the_serial_numbers(reproduce):
    parallel, serial = reproduce("canay", "--jobs", "2"), reproduce("canay")
    pd.testing.assert_frame_equal(table(parallel), table(serial), check_exact=True)


def test_dask_workers_give_the_serial_numbers(reproduce):
    distributed = pytest.importorskip("dask.distributed")
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with distributed.LocalCluster(n_workers=2, processes=True, **options) as cluster:
        remote = reproduce("canay", "--scheduler", cluster.scheduler_address)
        with distributed.Client(cluster) as client:
            done = client.run(lambda dask_worker: dask_worker.state.executed_count)
    assert len(done) == 2 and sum(done.values()) > 0
    pd.testing.assert_frame_equal(table(remote), table(reproduce("canay")), check_exact=True)


def test_an_unreachable_scheduler_is_one_line(tmp_path, monkeypatch, capsys):
    pytest.importorskip("dask.distributed")
    monkeypatch.setattr(cli, "CONNECT_SECONDS", 0.2)
    with socket.socket() as ours:  # bound, so that nothing else is there, but never listening
        ours.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{ours.getsockname()[1]}"
        assert cli.main(["reproduce", "canay", "--scheduler", address, "--out", str(tmp_path)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("pqr-cvx: error:") and address in line
