import contextlib

import pytest

from tests.support.browser import chromium
from tests.support.lab import Lab


@pytest.fixture
def new_lab(tmp_path):
    """Starts a server of the test's own."""
    with contextlib.ExitStack() as stack:
        yield lambda *options, **more: stack.enter_context(Lab(tmp_path / "lab", *options, **more))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """One server for a file's tests. They bring their own workers."""
    with Lab(tmp_path_factory.mktemp("lab")) as lab:
        yield lab


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started
