import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpufleet import halving
from gpufleet.errors import InvalidInput
from gpufleet.spec import JobSpec
from gpufleet.sweeps import typed_grid

ADAPTER = {"kind": "adapter", "adapter": {"base_model": "m", "dataset": "d"}}


def variants(**job):
    return [spec for _, spec in JobSpec.parse(job).variants()]


def test_a_grid_fills_command_env_and_name():
    jobs = variants(
        name="fit",
        command=["f", "--lr={lr}", "{x}"],
        env={"S": "{s}"},
        sweep={"lr": ["1e-4", 3], "s": [1, 2]},
    )
    assert [(job.command[1], job.env["S"]) for job in jobs] == [
        (f"--lr={lr}", s) for lr in ("1e-4", 3) for s in "12"
    ]
    assert (jobs[0].name, jobs[0].command[2], jobs[0].sweep) == ("fit lr=1e-4 s=1", "{x}", None)


def test_any_setting_can_be_swept_even_one_that_the_job_leaves_out():
    sweep = {"base_model": ["a", "b"], "adapter.target_modules": [["q", "v"]], "resources.vram": "2GiB"}
    jobs = variants(kind="adapter", adapter={"dataset": "d"}, sweep=sweep)
    assert [(j.adapter.base_model, j.adapter.target_modules, j.resources.gpus) for j in jobs] == [
        (name, ["q", "v"], 1) for name in "ab"
    ]


def test_the_cards_can_be_swept_beside_settings_that_need_them():
    jobs = variants(command="f", resources={"gpu_types": ["a100"]}, sweep={"resources.gpus": [1, 2]})
    jobs += variants(**ADAPTER, ddp={"policy": "cadence"}, sweep={"resources.gpus": [2, 4]})
    assert [job.resources.gpus for job in jobs] == [1, 2, 2, 4]


def test_a_list_gives_just_its_settings():
    jobs = variants(**ADAPTER, sweep=[{"rank": 2, "lr": "1e-3"}, {"rank": 4}])
    assert [(job.adapter.rank, job.adapter.lr) for job in jobs] == [(2, 1e-3), (4, 2e-4)]


@pytest.mark.parametrize(
    ("job", "words"),
    [
        ({"command": "true", "sweep": {"lr": [1]}}, "sweep.lr: is used nowhere"),
        ({**ADAPTER, "sweep": {"lr": []}}, "sweep: makes 0 jobs"),
        ({**ADAPTER, "sweep": dict.fromkeys(("lr", "seed", "rank"), [1] * 1000)}, "makes 1,000,000,000 jobs"),
        ({**ADAPTER, "sweep": {"adapter.lrr": [1]}}, "did you mean lr"),
        ({**ADAPTER, "sweep": {"rank": [2, -1]}}, r"adapter.rank: .* \(with rank=-1\)"),
        ({"command": "f {x}", "sweep": {"x": [float("nan")]}}, "finite number"),
        ({**ADAPTER, "sweep": "lr"}, "must be a grid"),
        ({**ADAPTER, "early_stopping": True}, "needs a sweep"),
        ({**ADAPTER, "early_stopping": True, "sweep": {"validation": [4, 0]}}, "with validation=0"),
        ({**ADAPTER, "early_stopping": True, "sweep": {"resources.gpus": [1, 2]}}, "with gpus=2"),
    ],
)
def test_a_bad_sweep_is_refused(job, words):
    with pytest.raises(InvalidInput, match=words):
        variants(**job)


@given(st.text("a '\"$`\\;{}x\n", max_size=8))
def test_a_value_stays_text_in_a_shell_command(value):
    [job] = variants(command="""x=; printf '%s|' {x} "\\"{x}" '\\{x}' "${x}" """, sweep={"x": [value]})
    assert subprocess.check_output(["sh", "-c", job.command], text=True) == f'{value}|"{value}|\\{value}||'


@pytest.mark.parametrize("size", range(4, 40))
def test_halving_a_sweep_that_moves_in_step_uses_at_most_half_of_its_samples(size):
    left, used, before = list(range(size)), 0, 0
    for share in (*halving.RUNGS, 1):
        used, before = used + len(left) * (share - before), share
        left = [loss for loss in left if halving.goes_on(loss, [other for other in left if other != loss])]
    assert used <= size / 2 and left[0] == 0


@pytest.mark.parametrize(
    "values", [{"values": [0, 1, 2]}, "0..2", *typed_grid(["n=0..2", "m = [0, '1', 2,]"], "").values()]
)
def test_other_ways_of_listing_values_are_understood(values):
    assert [job.command for job in variants(command="f {n}", sweep={"n": values})] == ["f 0", "f 1", "f 2"]


@pytest.mark.parametrize(
    ("command", "values", "words"),
    [
        ("f ${n}", [1], "with no"),
        ("f {n}", {"min": 0, "max": 1}, "distribution"),
        ("f {n}", "3..0", "upwards"),
    ],
)
def test_values_that_would_make_odd_jobs_are_refused(command, values, words):
    with pytest.raises(InvalidInput, match=words):
        variants(command=command, sweep={"n": values})


def test_a_key_that_is_typed_twice_is_refused():
    with pytest.raises(InvalidInput, match="lr stands twice"):
        typed_grid(["lr=1", "lr = 2"], "sweep")


def test_a_value_gets_no_shell_quotes_in_another_language():
    [job] = variants(command="#!/usr/bin/env python\nprint('{x}')", sweep={"x": ["a b"]})
    assert job.command.endswith("print('a b')")
