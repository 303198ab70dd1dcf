import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    """Quick tests go before Ray's. In a parallel run they go last, so the workers end together.

    That run starts with the longest file and, beside it, those that compile the kernels.
    """
    slow = {item.path for item in items if item.get_closest_marker("ray")}
    items.sort(key=lambda item: item.get_closest_marker("ray") is not None)
    if "PYTEST_XDIST_WORKER" in os.environ:
        items.sort(key=lambda item: item.path not in slow)
        items.sort(key=lambda item: item.path.parent.name != "backends")
        items.sort(key=lambda item: item.path.name != "test_cluster.py")


@pytest.fixture(scope="session")
def real_data():
    """The folder of public data sets, which are not part of the repository."""
    folder = os.environ.get("DISTMONO_TEST_DATA")
    if not folder:
        pytest.skip("DISTMONO_TEST_DATA does not name the folder of real data")
    return Path(folder).resolve()


@pytest.fixture
def torch_path(monkeypatch):
    """Turn the compiled kernels off, so that CPU tensors take the path of CUDA ones."""
    from distmono.backends import BACKENDS

    monkeypatch.delitem(BACKENDS, "cpu")
