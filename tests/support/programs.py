"""System programs and kernel features that some tests need."""

import os
import shutil
from pathlib import Path

import pytest


def program(name, package):
    """Its path. Without it the test is skipped with the install line, except in CI, where it fails."""
    postgres = [str(path) for path in sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)]
    path = shutil.which(name, path=os.pathsep.join([os.environ["PATH"], *postgres, "/usr/sbin", "/sbin"]))
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {name}: sudo apt install {package}")
    return path


def needs_root(why):
    if os.geteuid() != 0:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs root, to {why}")
