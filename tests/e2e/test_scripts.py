"""Commands as people write them."""

import pytest


@pytest.fixture(scope="module")
def lab(server):
    server.add_worker("birch")
    return server


@pytest.mark.parametrize(
    ("script", "state", "log"),
    [
        ("(sleep 0.3; echo late) &> train.log; cat train.log", "succeeded", "late\n"),
        ("echo LR=0.5 > settings; source settings; echo $LR", "succeeded", "0.5\n"),
        ("set -o pipefail; false | cat", "failed", ""),
        ("#!/bin/sh -e\necho one; false; echo two", "failed", "one\n"),
        (
            "#!/usr/bin/env python\nimport math as data\nprint(f'{data.pi:.2f}', f'{data.inf}')",
            "succeeded",
            "3.14 inf\n",
        ),
    ],
)
def test_a_string_runs_in_bash_or_in_the_program_that_it_names(lab, script, state, log):
    job = lab.run(script)
    assert (job["state"], job["log"]) == (state, log)
