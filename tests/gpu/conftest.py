"""These tests need one CUDA device, and download nothing."""

import pytest
import torch


@pytest.fixture(scope="session", autouse=True)
def _needs_a_gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
