"""The device version of each kernel, on a device."""

import pytest

from tests.kernels.test_versions import CASES, check_versions_agree


@pytest.mark.parametrize("name", CASES)
def test_kernels_give_the_references_bits(cuda, name):
    check_versions_agree(name, cuda)
