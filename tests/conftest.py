"""Nothing here may need Django or Celery: tests/gpu runs without them."""

import os

import pytest
from hypothesis import settings

# Tests run side by side, and threads of torch that spin while they wait would starve each other.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
pytest.register_assert_rewrite("tests.support")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def driver(tmp_path):
    from tests.support.nvml import FakeDriver

    return FakeDriver(tmp_path / "driver")
