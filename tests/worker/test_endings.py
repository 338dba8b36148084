import pytest
from hypothesis import given
from hypothesis import strategies as st

from worker.supervisor.endings import classify
from worker.supervisor.output import Log

TRACE = b"Traceback (most recent call last):\n  File 'train.py'\n"
CUDA = TRACE + b"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB\n"


@pytest.mark.parametrize(
    ("code", "output", "host_killed", "reason"),
    [
        (1, CUDA, False, "cuda_out_of_memory"),
        (1, CUDA + TRACE + b"ChildFailedError: \n", False, "cuda_out_of_memory"),
        (1, TRACE + b"MemoryError\n", False, "host_out_of_memory"),
        (1, TRACE + b"RuntimeError: DefaultCPUAllocator: can't allocate memory", False, "host_out_of_memory"),
        (137, b"", True, "host_out_of_memory"),
        (137, b"", False, "exit_code"),
        (1, b"", True, "exit_code"),
        (1, CUDA + b"Halving the batch\n" + TRACE + b"KeyError: 'label'\n", False, "exit_code"),
        (0, CUDA, False, "completed"),
    ],
)
def test_cuda_and_host_memory_are_told_from_an_ordinary_failure(code, output, host_killed, reason):
    assert classify(code, output, host_killed)[0] == reason


def test_an_ordinary_failure_quotes_its_exception():
    assert classify(1, TRACE + b"KeyError: 'label'\n", False)[1] == "It exited with code 1: KeyError: 'label'"


@given(st.lists(st.binary(max_size=300), max_size=12))
def test_a_log_is_exact_within_its_cap_and_keeps_head_and_tail_past_it(tmp_path_factory, writes):
    path = tmp_path_factory.mktemp("log") / "log"
    log = Log(path, cap_bytes=400)
    for data in writes:
        log.add(data)
    assert log.finish()
    log.close()
    whole = b"".join(writes)
    assert path.read_bytes() == (whole if len(whole) <= 400 else whole[:200] + whole[-200:])
    assert log.cut_at == (None if len(whole) <= 400 else 200)


@pytest.mark.parametrize(
    "launcher",
    [
        b"torch.distributed.elastic.multiprocessing.errors.ChildFailedError: \n",
        b"subprocess.CalledProcessError: Command '['python', 'train.py']' returned non-zero exit status 1.\n",
    ],
)
def test_a_scripts_exception_is_the_cause_and_not_its_launchers(launcher):
    own = TRACE + b"[rank0]: ValueError: no labels\n"
    assert classify(1, own + TRACE + launcher, False)[1].endswith("ValueError: no labels")
    assert launcher.decode().strip() in classify(1, TRACE + launcher, False)[1]
