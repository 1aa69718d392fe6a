import os

import pytest

from tests.pool import Pool

os.environ["MPLBACKEND"] = "Agg"


@pytest.fixture(scope="session")
def pool():
    pool = Pool()
    yield pool
    pool.close()
