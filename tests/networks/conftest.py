import pytest

from fire_train.networks.restormer import ops
from fire_train.runtime import fast_paths


@pytest.fixture(autouse=True)
def untried_fast_paths(monkeypatch):
    for name, value in {"allowed": True, "passed": set(), "failed": {}}.items():
        monkeypatch.setattr(fast_paths, name, value)
    monkeypatch.setattr(ops, "_tried_dtypes", [])
