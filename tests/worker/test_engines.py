"""Choosing a container engine. Shell scripts stand in for the engines; benchmarks/guest has the real ones."""

import os
from types import SimpleNamespace

import pytest

from gpufleet.errors import UserError
from gpufleet.wire import CardReading
from worker.devices.base import Cards
from worker.environments import containers, engines
from worker.environments.engines import Engine, Engines, Finding, find_engine
from worker.host.accounts import Account

ANN = Account("ann", 1234, 1234, [1234, 0], "/home/ann")
ONE_CARD = SimpleNamespace(
    read=lambda: Cards([CardReading(uuid="GPU-1", index=0)]),
    container_arguments=lambda engine, cards: [f"--card={card.uuid}" for card in cards],
)


@pytest.fixture
def find(tmp_path, monkeypatch):
    """Install engines that each fail on a command line with the given word, and choose among them."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/socket")

    def find(choice="auto", **refusing):
        for name, word in refusing.items():
            script = f'case "$*" in *{word}*) echo "no {word}" >&2; exit 125; esac'
            (tmp_path / name).write_text(f'#!/bin/sh\necho "$1" >> "$0.calls"; {script}')
            (tmp_path / name).chmod(0o755)
        return find_engine(choice, None, dict(os.environ), ONE_CARD)

    return find


@pytest.mark.parametrize(
    ("choice", "refusing", "name", "passes_cards", "said"),
    [
        ("auto", {"podman": "nothing", "docker": "nothing"}, "podman", True, ""),
        ("auto", {"podman": "GPU-1", "docker": "nothing"}, "docker", True, ""),
        ("auto", {"podman": "import", "docker": "nothing"}, "docker", True, ""),
        ("auto", {"podman": "GPU-1", "docker": "run"}, "podman", False, "Docker can't start a container as"),
        ("auto", {"podman": "run", "docker": "GPU-1"}, "docker", False, "Docker can't pass cards (no GPU-1)"),
        ("auto", {"podman": "run"}, None, True, "(no run)"),
        ("auto", {}, None, True, ""),
        ("docker", {"podman": "nothing", "docker": "nothing"}, "docker", True, ""),
        ("docker", {"docker": "GPU-1"}, "docker", True, "can't pass cards"),
        ("docker", {"podman": "nothing"}, None, True, "Docker is not installed"),
        ("off", {"podman": "nothing"}, None, True, ""),
    ],
)
def test_the_engine_that_does_most_is_chosen(find, choice, refusing, name, passes_cards, said):
    finding = find(choice, **refusing)
    assert (finding.engine and finding.engine.name, finding.passes_cards) == (name, passes_cards)
    assert said in finding.problem and bool(said) == bool(finding.problem)


def test_an_option_that_the_engine_refuses_is_left_out_and_the_trial_leaves_no_image(find, tmp_path):
    options = find(docker="memlock").engine.options
    assert [option.split("=")[1] for option in options] == ["nofile", "nproc"]
    assert (tmp_path / "docker.calls").read_text().split()[-1] == "rmi"


def test_an_engine_that_starts_late_is_offered_once_it_works(monkeypatch):
    monkeypatch.setattr(engines, "RETRY_S", (0, 0))
    findings = [Finding(Engine("docker")), *[Finding(problem="No daemon.")] * 3]
    found = Engines("off", lambda account: findings.pop())
    with pytest.raises(UserError, match="No daemon"):
        found.engine_for(None, needs_cards=False)
    found.keep_trying(None)
    assert found.offered.engine == found.engine_for(None, needs_cards=True) == Engine("docker")


def test_under_docker_the_account_keeps_its_name_and_groups(tmp_path):
    docker = Engine("/usr/bin/docker")
    assert {"--user=1234:1234", "--group-add=0", "--memory=64m"} <= set(docker.run_words(ANN, 1, 64))
    assert f"--volume={tmp_path}/passwd:/etc/passwd:ro" in containers.name_the_account(docker, ANN, tmp_path)
    assert "\nann:x:1234:1234:" in (tmp_path / "passwd").read_text()
