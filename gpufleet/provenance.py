"""Which commit a code folder was at."""

import subprocess
from pathlib import Path


def git_state(folder: Path) -> dict[str, object] | None:
    """Return a folder's commit, branch and dirtiness, or None if git or a commit is missing."""
    argv = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--", "."]
    try:
        status = subprocess.run(argv, cwd=folder, capture_output=True, check=True, timeout=30).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    lines = status.decode(errors="replace").splitlines()
    headers = dict(line[2:].split(" ", 1) for line in lines if line.startswith("# "))
    if headers["branch.oid"] == "(initial)":
        return None
    return {
        "commit": headers["branch.oid"],
        "branch": "" if headers["branch.head"] == "(detached)" else headers["branch.head"][:200],
        "dirty": len(lines) > len(headers),
    }
