"""Metrics in the Trainer's log lines and in TensorBoard's event files, as tqdm and torch write them."""

import io
import json
import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.summary import Writer
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from worker.metrics.collector import Collector
from worker.supervisor.folder import LaunchFolder


def new_launch(path):
    folder = LaunchFolder(path)
    folder.code.mkdir(parents=True)
    for file in (folder.metrics, folder.log, path / "started.json"):
        file.touch()
    return folder


def points_in(folder):
    return [json.loads(line) for line in folder.metrics.read_text().splitlines()]


def trainers_log():
    log = io.StringIO()
    with tqdm(total=30, file=log, mininterval=3600) as bar:
        for step in range(1, 31):
            bar.update()
            if step % 7 == 0:
                with tqdm(total=4, file=log, leave=False, mininterval=0) as evaluation:
                    evaluation.update(4)
                    bar.write(str({"loss": f"{1 / step:.4g}", "grad_norm": 2.0, "epoch": "0.5"}), file=log)
            if step == 10:
                bar.write("{'not': 'a metric'}", file=log)
    return log.getvalue().encode()


LOG = trainers_log()


@given(st.lists(st.integers(0, len(LOG)), max_size=6))
def test_each_line_gets_its_step_however_the_log_arrives(tmp_path_factory, cuts):
    folder = new_launch(tmp_path_factory.mktemp("launch"))
    for cut in (*sorted(cuts), len(LOG)):
        folder.log.write_bytes(LOG[:cut])
        Collector(folder, None, None).collect()  # A new one each time, as after a restart.
    Collector(folder, None, None).collect(is_end=True)
    assert [(one["step"], one["loss"]) for one in points_in(folder)] == [
        (7, 0.1429),
        (14, 0.07143),
        (21, 0.04762),
        (28, 0.03571),
    ]


def test_a_line_that_overtakes_the_end_of_its_blank_keeps_its_step(tmp_path):
    folder = new_launch(tmp_path)
    bar = "\r 10%|#  | {}/50 [00:01<00:09, 5it/s]"
    lines = (f"\r{' ' * 40}{{'loss': 1, 'epoch': 1}}\n\r{bar.format(step)}" for step in (7, 14))
    folder.log.write_text(bar.format(1) + "".join(lines))
    Collector(folder, None, None).collect(is_end=True)
    assert [one["step"] for one in points_in(folder)] == [7, 14]


def test_a_line_with_no_bar_has_no_step_and_nan_stays(tmp_path):
    folder = new_launch(tmp_path)
    folder.log.write_bytes(b"{'loss': nan, 'epoch': 1.0}\n{'lr': 0.1}\n")
    Collector(folder, None, None).collect()
    assert folder.metrics.read_text() == '{"loss": NaN, "epoch": 1.0}\n'


def test_event_files_are_read_as_they_grow_and_old_ones_and_own_names_are_left_out(tmp_path):
    folder = new_launch(tmp_path)
    with SummaryWriter(folder.code / "old") as old:
        old.add_scalar("loss", 9, 0)
    os.utime(next(folder.code.glob("old/*")), (0, 0))
    folder.metrics.write_text('{"accuracy": 1}\n')
    collector = Collector(folder, None, None)
    with SummaryWriter(folder.code / "runs/train") as writer:
        writer.add_scalar("loss", 0.1, 0)
        writer.add_scalar("accuracy", 0.5, 0)
        writer.add_image("picture", np.random.default_rng(0).random((3, 256, 256)), 0)
        writer.flush()
        collector.collect()
        assert points_in(folder) == [{"accuracy": 1}, {"step": 0, "loss": 0.1}]
        writer.add_scalar("loss", 0.05, 40, new_style=True)
    other = Writer(str(folder.output / "validation"))
    other.add_scalar("loss", 0.3, step=40)
    other.close()
    (folder.code / "events.out.tfevents.0.damaged").write_bytes(bytes(range(256)))
    collector.collect(is_end=True)
    assert points_in(folder)[2:] == [{"step": 40, "loss": 0.05}, {"step": 40, "validation/loss": 0.3}]


@pytest.mark.parametrize("is_ours", [True, False])
def test_in_a_shared_folder_only_the_jobs_own_files_count(tmp_path, monkeypatch, is_ours):
    folder = new_launch(tmp_path / "launch")
    monkeypatch.setattr(
        "worker.supervisor.processes.mark_of", lambda pid: "launch" * (is_ours and pid == os.getpid())
    )
    with SummaryWriter(tmp_path / "shared") as writer:
        writer.add_scalar("loss", 1, 3)
    Collector(folder, None, str(tmp_path / "shared")).collect()
    assert points_in(folder) == [{"step": 3, "loss": 1}] * is_ours
