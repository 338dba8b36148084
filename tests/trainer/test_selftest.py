"""`gpufleet selftest` passes on a sound host, and names the check that a planted fault breaks."""

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from gpufleet.selftest_checks import CHECKS
from tests.support.lab import GPUFLEET
from tests.support.nvml import MIB, card
from trainer.adapters import engine
from trainer.adapters.adapter_state import AdapterState
from trainer.adapters.lora import Lora
from trainer.selftest import nvml, training
from trainer.selftest.__main__ import selftest
from trainer.selftest.children import outcome

ROOT = Path(__file__).parents[2]
# huggingface_hub brings an HTTP client of its own choice, so that is hidden from this project's code alone.
WITHOUT_THE_SERVER = """
import builtins, sys

for name in ("django", "celery", "kombu", "redis", "channels", "psycopg", "websockets", "pytest_django"):
    sys.modules[name] = None

def importing(name, globals=None, *more, real=builtins.__import__, **named):
    importer = (globals or {}).get("__name__", "").partition(".")[0]
    if name.startswith("httpx") and importer in ("gpufleet", "trainer", "worker", "tests", "__main__"):
        raise ModuleNotFoundError(name, name=name)
    return real(name, globals, *more, **named)

builtins.__import__ = importing
"""


@pytest.fixture
def customised(tmp_path, monkeypatch):
    """Runs some code at the start of every Python process."""

    def customise(code):
        (tmp_path / "sitecustomize.py").write_text(code)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    return customise


@pytest.mark.slow
def test_it_passes_on_the_cpu_without_django_celery_or_an_http_client(customised, tmp_path):
    customised(WITHOUT_THE_SERVER)
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GPUFLEET_METRICS_FILE": str(tmp_path / "metrics")}
    done = subprocess.run([GPUFLEET, "selftest", "--json"], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads(done.stdout)
    results = {check["name"]: check["result"] for check in report["checks"]}
    assert results == dict.fromkeys(CHECKS, "passed") | {"nvml": "skipped", "memory-fp16": "skipped"}
    assert report["device"] == "CPU" and report["speeds"][0]["tflops"] > 0
    assert not (tmp_path / "metrics").exists()


@pytest.mark.slow
def test_the_gpu_tests_start_without_django_celery_or_an_http_client(customised):
    customised(WITHOUT_THE_SERVER)
    env = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "--collect-only", "-q", "-p", "no:cacheprovider", "tests/gpu"]
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0 and "test_adapters.py::" in done.stdout, done.stdout + done.stderr


def mixing_up_ranks(monkeypatch):
    padded = Lora.padded
    monkeypatch.setattr(
        Lora,
        "padded",
        lambda self, layers, rank: [one * (rank / self.rank) for one in padded(self, layers, rank)],
    )


def forgetting_the_optimizer(monkeypatch):
    load = AdapterState._load
    monkeypatch.setattr(
        AdapterState, "_load", lambda self, *found: (load(self, *found), self.optimizer.state.clear())
    )


def underestimating(monkeypatch):
    estimate = training.estimate
    monkeypatch.setattr(
        training, "estimate", lambda asked: estimate(asked).model_copy(update={"activations_mb": 5})
    )


def giving_up_when_full(monkeypatch):
    monkeypatch.setattr(engine, "is_out_of_memory", lambda _: False)


@pytest.mark.parametrize(
    ("plant", "check", "said"),
    [
        (mixing_up_ranks, training.shared, "differs from stock PEFT's"),
        (forgetting_the_optimizer, training.resume, "A resumed run differs"),
        (underestimating, partial(training.memory, precision="fp32"), "Sizing allows for 10%"),
        (giving_up_when_full, training.out_of_memory, "Out of memory"),
    ],
)
def test_a_fault_in_the_trainer_fails_its_check(monkeypatch, tmp_path, plant, check, said):
    plant(monkeypatch)
    found = outcome(lambda: check(torch.device("cpu"), tmp_path))
    assert found["result"] == "failed" and said in found["detail"]


PLANTED = """
import ctypes, sys

if "trainer.selftest.on_device" in sys.orig_argv and "nvml" in sys.orig_argv:
    ctypes.string_at(0)
if "trainer.selftest.collectives" in sys.orig_argv:
    from trainer.parallel.net.collective import CollectiveGroup

    CollectiveGroup._all_reduce = lambda self, vector: vector
"""


@pytest.mark.slow
def test_a_crash_a_wrong_sum_and_a_torch_that_lacks_the_cards_each_fail_by_name(customised, driver):
    customised(PLANTED)
    driver.show(card("Tesla V100-SXM2-32GB", capability="7 0"))
    env = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"} | driver.env
    command = [GPUFLEET, "selftest", "--only", "nvml,collectives"]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    text = " ".join(done.stdout.split())
    assert done.returncode == 1
    assert "FAILED nvml Its process was killed by SIGSEGV" in text
    assert "FAILED collectives With compression: none: the result differs from one process's" in text
    assert "finds no card, so only the CPU was tested" in text and "--torch-backend cu126" in text
    assert text.endswith("Failed: torch on this host. Failed: nvml on cpu. Failed: collectives on cpu.")


@pytest.mark.parametrize(
    ("total_mb", "seen_share", "result"), [(24564, 1, "passed"), (49140, 1, "failed"), (24564, 0, "failed")]
)
def test_nvml_must_read_the_card_that_torch_uses(monkeypatch, total_mb, seen_share, result):
    taken, seen = [], SimpleNamespace(uuid="0a", total_memory=24100 * MIB)
    stand_in = SimpleNamespace(
        cuda=SimpleNamespace(get_device_properties=lambda _: seen, empty_cache=list),
        zeros=lambda *_, **__: None,
        empty=lambda size, **_: taken.append(size * seen_share),
        uint8=None,
    )
    monkeypatch.setattr(nvml, "torch", stand_in)
    monkeypatch.setattr("pynvml.nvmlInit", list)
    monkeypatch.setattr("pynvml.nvmlDeviceGetHandleByUUID", {"GPU-0a": 1}.__getitem__)
    monkeypatch.setattr(
        "pynvml.nvmlDeviceGetMemoryInfo", lambda _: SimpleNamespace(total=total_mb * MIB, used=sum(taken))
    )
    found = outcome(lambda: nvml.check(torch.device("cuda")))
    assert found["result"] == result and "NVML" in found["detail"]


def test_a_hang_ends_at_the_time_limit(customised, tmp_path):
    customised("import time; time.sleep(600)")
    [check] = selftest(["torch"], tmp_path, limit_s=0.2).checks
    assert check.result == "failed" and "no answer in the time" in check.detail
