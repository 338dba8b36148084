"""These tests need a real NVIDIA card, and neither Django nor Celery."""

import pytest


@pytest.fixture(autouse=True, scope="session")
def needs_a_card():
    import torch

    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
