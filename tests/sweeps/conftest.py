import pytest


@pytest.fixture(autouse=True)
def normal_worker_priority(monkeypatch):
    """Ray lowers the priority of its workers, so tests that run in parallel would starve them."""
    monkeypatch.setenv("RAY_worker_niceness", "0")
