"""Ctrl-C stops a run, whatever the estimator makes of it, and is never saved as a result."""

import contextlib
import signal
import threading

import pytest
from joblib import parallel_config

from pqr_cvx import parallel
from pqr_cvx.simulate import Design, run


def press():
    signal.raise_signal(signal.SIGINT)


def swallowed(data):
    with contextlib.suppress(BaseException):
        press()
    return {"false": 0.0}


def renamed(data):
    swallowed(data)
    raise SystemError("returned a result with an exception set")


@pytest.mark.parametrize("estimator", [lambda data: press(), swallowed, renamed])
def test_an_interrupt_inside_an_estimator_stops_the_run(tmp_path, estimator, ctrl_c):
    with pytest.raises(KeyboardInterrupt):
        run(Design(n=3), {"a": estimator}, reps=2, checkpoint=tmp_path)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert [path.name for path in tmp_path.iterdir()] == ["settings.json"]


def test_a_thread_stops_once_its_caller_has_gone():
    started, gone, ended, steps = threading.Event(), threading.Event(), threading.Event(), []

    def task(item):
        if item == "interrupted":
            started.wait(30)
            raise KeyboardInterrupt
        try:
            for step in range(5):
                with parallel.interruptible():
                    steps.append(step)
                    started.set()
                    gone.wait(30)
        finally:
            ended.set()

    with parallel_config("threading"), pytest.raises(KeyboardInterrupt):
        list(parallel.run(task, ["interrupted", "long"], 2, None))
    gone.set()
    assert ended.wait(30)
    assert steps == [0]
