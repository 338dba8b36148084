import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow
# For each of sabotage.py's bugs, a seed at or shortly before one that finds it.
BUGS = {
    "no-lease": 92,
    "no-record-of-start": 0,
    "no-idempotency": 0,
    "blind-append": 0,
    "no-release": 0,
    "one-file-short": 0,
    "stale-nodes": 0,
}


def simulate(*options, **env):
    argv = [sys.executable, "-m", "tests.simulation", *map(str, options)]
    return subprocess.run(argv, capture_output=True, text=True, env=os.environ | env)


def test_the_promises_hold_through_seeded_faults():
    result = simulate("--seeds", 40)
    assert result.returncode == 0, result.stderr
    assert all(fault in result.stdout for fault in ("server killed", "power cut", "message repeated"))


def test_a_seed_tells_the_same_story_alone_and_after_others():
    alone = simulate("--first", 5, "--story", PYTHONHASHSEED="1").stdout.splitlines()
    story = "\n".join(line for line in alone if "." in line[:8])
    assert "starts on" in story
    assert story in simulate("--seeds", 6, "--story", PYTHONHASHSEED="2").stdout


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_found(bug):
    assert "fails. To see how" in simulate("--plant", bug, "--first", BUGS[bug], "--seeds", 300).stderr
