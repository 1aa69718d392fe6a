import os

import pytest
import torch

from tests.devices import standin
from tests.kernels.sanitizers import why_no_build
from tests.pool import Pool

os.environ["MPLBACKEND"] = "Agg"


def pytest_addoption(parser):
    parser.addoption("--standin", choices=["cuda", "mps"], help="run only the device tests, on a stand-in for a GPU")


def pytest_configure(config):
    config.addinivalue_line("markers", "standin: needs the stand-in for a GPU, and is left out without --standin")
    config.addinivalue_line("markers", "hardware: needs a real GPU, and is left out with --standin")
    config.addinivalue_line("markers", "extension: tests the C extension, and is left out where it cannot be built")
    if kind := config.getoption("standin"):
        if reason := standin.why_unavailable():
            raise pytest.UsageError(reason)
        standin.install(kind)


def pytest_collection_modifyitems(config, items):
    def can_run(item):
        if item.get_closest_marker("extension") and why_no_build():
            return False
        if (kind := config.getoption("standin")) is None:
            return not item.get_closest_marker("standin")
        fixtures = getattr(item, "fixturenames", ())
        suits_device = "device" in fixtures and (kind == "cuda" or "cuda" not in fixtures)
        return suits_device and not item.get_closest_marker("hardware")

    config.hook.pytest_deselected(items=[item for item in items if not can_run(item)])
    items[:] = filter(can_run, items)


@pytest.fixture(scope="session")
def pool(pytestconfig):
    pool = Pool(pytestconfig.getoption("standin"))
    yield pool
    pool.close()


@pytest.fixture
def several_threads():
    """`make test` gives each worker one thread, with which no threaded code would run."""
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)
