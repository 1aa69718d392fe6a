import os

import pytest
import torch

from tests.pool import Pool

os.environ["MPLBACKEND"] = "Agg"


@pytest.fixture(scope="session")
def pool():
    pool = Pool()
    yield pool
    pool.close()


@pytest.fixture
def several_threads():
    """`make test` gives each worker one thread, with which no threaded code would run."""
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)
