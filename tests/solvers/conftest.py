"""A view of the structured solver's work."""

import pytest

from pqr_cvx.solvers.structured.interior_point.mehrotra import CentralPath


@pytest.fixture
def paths(monkeypatch):
    """Every path that was followed."""
    followed, follow = [], CentralPath.follow

    def recording(path, *limits):
        if path not in followed:
            followed.append(path)
        follow(path, *limits)

    monkeypatch.setattr(CentralPath, "follow", recording)
    return followed
