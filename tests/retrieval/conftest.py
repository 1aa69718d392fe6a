import pytest

from exactmetrics.core import memory


@pytest.fixture
def no_memory_limit(monkeypatch):
    """Lets a tiny `max_memory` force many tiles and a sharded gallery on small inputs."""
    monkeypatch.setattr(memory, "LEAST_MEMORY", 0)
