"""A view of the structured solver's work."""

import pytest

from pqr_cvx.solvers.structured import (
    interior,
)


@pytest.fixture
def paths(monkeypatch):
    """Every path that was followed."""
    followed, follow = [], interior.CentralPath.follow

    def recording(path, *limits):
        if path not in followed:
            followed.append(path)
        follow(path, *limits)

    monkeypatch.setattr(interior.CentralPath, "follow", recording)
    return followed
