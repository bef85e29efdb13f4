"""Runs of the command, shared between the tests that read them."""

import functools

import pytest

from pqr_cvx.experiments.cli import main


@pytest.fixture(scope="session")
def reproduce(tmp_path_factory):
    """Run one study with --quick, once for each set of options, and return its folder."""

    @functools.cache
    def run(name, *options):
        out = tmp_path_factory.mktemp(name)
        serial = [] if {"--jobs", "--scheduler"} & set(options) else ["--jobs", "1"]
        assert main(["reproduce", name, "--quick", "--out", str(out), *serial, *options]) == 0
        return out / name

    return run
