"""How to build one environment, and what the result depends on."""

import hashlib
import json
import re
import shlex
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

_NOT_SOURCE = re.compile(r"^build/|(^|/)(\.git|\.venv|__pycache__|[^/]*\.egg-info)/")


@dataclass
class Recipe:
    install: Callable[[Path], None]
    """Builds the environment at a path."""
    parts: list[str]
    """All that the result depends on."""
    project: Path | None = None
    """A project whose code stays in place, so that editing it needs no new build."""
    variables: dict[str, str] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)
    commands: dict[str, str] = field(default_factory=dict)
    """Scripts for the job's path, by name."""


def read_text(path: Path) -> str:
    raw = path.read_bytes()
    return raw.decode(json.detect_encoding(raw), "replace")


def digest_of(path: Path) -> str:
    digest = hashlib.sha256()
    for file in [path] if path.is_file() else sorted(path.rglob("*")):
        name = file.relative_to(path).as_posix()
        if file.is_file() and not _NOT_SOURCE.search(name):
            with file.open("rb") as opened:
                digest.update(ascii(name).encode() + hashlib.file_digest(opened, "sha256").digest())
    return digest.hexdigest()


def run(*argv: object, cwd: Path | None = None, env: dict[str, str] | None = None) -> None:
    print("$", shlex.join(map(str, argv)), flush=True)
    if code := subprocess.call(list(map(str, argv)), cwd=cwd, env=env):
        sys.exit(code)
