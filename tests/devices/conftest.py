"""The tests here run on a real accelerator, or on the stand-in with `--standin=cuda` or `--standin=mps`."""

import os

import pytest
import torch

collect_ignore = ["standin"]
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # older torch asks for it in deterministic mode


@pytest.fixture(scope="session")
def device(pytestconfig):
    """The type of the accelerator, "cuda" or "mps"."""
    real = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else None
    return pytestconfig.getoption("standin") or real or pytest.skip("needs a GPU, or --standin")


@pytest.fixture
def cuda(device):
    """In place of `device`, for a test that is about CUDA."""
    return device if device == "cuda" else pytest.skip("needs CUDA")


@pytest.fixture
def deterministic():
    """As `Trainer(deterministic=True)` sets it."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)
