import warnings

import pytest


@pytest.fixture
def quietly():
    """Small random batches often lack a class, which we and TorchMetrics warn of."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*the targets hold no")
        warnings.filterwarnings("ignore", module="torchmetrics|sklearn")
        yield
