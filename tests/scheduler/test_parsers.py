"""Command heads and progress bars."""

import math
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from scheduler import command_head, parse_tqdm

LAUNCHERS = [
    "torchrun --nproc-per-node 2 {}.py",
    "accelerate launch --config_file ds.yaml {}.py --lr 1",
    "uv run --with numpy python {}.py",
    "uv run {}.py",
    "python3.12 -u {}.py",
    "/usr/bin/python3 /abs/{}.py --seed 0",
    "python -m torch.distributed.run --nnodes 2 {}.py",
    "bash -c 'cd /data && source env/bin/activate && python {}.py | tee log'",
    "CUDA_LAUNCH_BLOCKING=1 timeout 2h python {}.py",
    "conda run -n ml python {}.py",
]
WORDS = [
    "python",
    "-m",
    "-c",
    "bash",
    "uv",
    "run",
    "env",
    "torchrun",
    "a.py",
    "&&",
    "|",
    "'",
    "",
    " ",
    "A=1",
    "/",
]


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_the_head_is_the_script_whatever_launches_it(launcher):
    assert command_head(launcher.format("a")) == "a.py"
    assert command_head(shlex.split(launcher.format("b"))) == "b.py"


def test_modules_and_inline_programs_have_heads_of_their_own():
    assert command_head("python -m pkg.x --seed 1") == "pkg.x"
    assert command_head("bash -c 'make all'") != command_head("bash -c 'make test'")
    assert command_head(["python", "-c", "train(1)"]) == command_head(["python", "-c", "train(2)"])


@given(st.sampled_from(LAUNCHERS[:7]), st.lists(st.text()))
def test_a_scripts_arguments_never_change_its_head(launcher, arguments):
    assert command_head([*shlex.split(launcher.format("a")), *arguments]) == "a.py"


@given(st.lists(st.sampled_from(WORDS) | st.text(max_size=4)))
def test_any_command_has_a_head(words):
    assert isinstance(command_head(words), str) and isinstance(command_head(" ".join(words)), str)


def bar(done, total, label="", left="01:00"):
    return f"\r{label}{100 * done // total}%|██  | {done}/{total} [00:20<{left},  1.25it/s]".encode()


@given(st.binary(), st.integers(1, 10**6), st.integers(1, 10**6))
def test_a_bar_is_read_after_any_output(noise, done, more):
    progress = parse_tqdm(noise + bar(done, done + more))
    assert (progress.done, progress.total, progress.per_s) == (done, done + more, more / 60)


@given(st.from_regex(r"(Epoch \d/\d: )?\d+(\.\d)?k?/\d+k? \[[\d:]{4,8}<([\d:]{4,8}|\?)", fullmatch=True))
def test_anything_like_a_bar_gives_sane_progress_or_none(text):
    progress = parse_tqdm(text.encode())
    assert progress is None or (0 < progress.done < progress.total and 0 < progress.per_s < math.inf)


def test_the_latest_state_of_the_outermost_bar_is_taken():
    log = bar(1, 10, "epochs: ", "1:00:00") + bar(2, 10, "epochs: ", "50:00") + b"\n" + bar(7, 50) + b"\x1b[A"
    progress = parse_tqdm(log)
    assert (progress.done, progress.total) == (2, 10)


def test_an_epochs_bar_is_stretched_over_the_epochs_to_come():
    progress = parse_tqdm(bar(25, 100, "Epoch 2/10: "))
    assert (progress.done, progress.total) == (125, 1000)


@pytest.mark.parametrize("log", [b"", b"3/4 done", bar(1, 4, "Loading checkpoint shards: "), bar(9, 9)])
def test_set_up_bars_finished_bars_and_plain_text_are_no_progress(log):
    assert parse_tqdm(log) is None


@pytest.mark.parametrize(
    ("label", "counts"),
    [
        ("Epoch 2:", False),
        ("Train epoch: 7:", False),
        ("Validation DataLoader 0:", False),
        ("Epoch:", True),
        ("", True),
    ],
)
def test_a_bar_for_one_epoch_of_an_unknown_number_is_passed_over(label, counts):
    bar = f"\r{label} 50%|#####     | 50/100 [00:30<00:30,  1.67it/s, v_num=0]"
    assert (parse_tqdm(bar.encode()) is not None) == counts
