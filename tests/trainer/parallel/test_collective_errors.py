"""What is made of NCCL's errors, whose first line names only the call that failed."""

from types import SimpleNamespace

import pytest
import torch

from gpufleet.ddp_spec import DdpSpec
from trainer.errors import TrainingError
from trainer.parallel.net.collective import CollectiveGroup
from trainer.parallel.net.coordinator_client import Regroup, View

OPENING = (
    "NCCL error in: /src/NCCLUtils.cpp:77, {} (run with NCCL_DEBUG=INFO for details), NCCL version 2.27.3"
)
CUDA = OPENING.format("unhandled cuda error") + "\nncclUnhandledCudaError: Call to CUDA function failed."
SYSTEM = OPENING.format("unhandled system error") + "\nncclSystemError: System call (e.g. socket) failed."


def sum_failing_with(message, told):
    def fail(_):
        raise torch.distributed.DistBackendError(message)

    client = SimpleNamespace(tell=lambda kind, **fields: told.append(fields["reason"]))
    view = View(generation=1, members=[0, 1])
    group = CollectiveGroup(client, view, 0, torch.device("cpu"), DdpSpec())
    group.abandon()
    group.thread.join()
    group._backend = SimpleNamespace(allreduce=fail)
    group.sum_exactly(torch.zeros(1))


@pytest.mark.parametrize(
    ("opening", "last_error", "remedy"),
    [
        (CUDA, "Cuda failure 2 'out of memory'", "Lower the batch size"),
        (CUDA, "Cuda failure 217 'peer access is not supported'", "gpufleet selftest"),
        (SYSTEM, "Error while creating shared memory segment /dev/shm/nccl-a (size 9637888)", "/dev/shm on"),
        (SYSTEM, "Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory", "lock memory"),
        (SYSTEM, "Bootstrap : no socket interface found", "NCCL_SOCKET_IFNAME"),
    ],
)
def test_a_fault_of_this_host_fails_at_once_with_its_cause_and_remedy(opening, last_error, remedy):
    told = []
    with pytest.raises(TrainingError, match=remedy) as raised:
        sum_failing_with(f"{opening}\nLast error:\n{last_error}", told)
    assert last_error in str(raised.value) and "ports" not in str(raised.value) and not told


def test_a_peer_that_cant_be_reached_gets_a_new_group_and_the_whole_cause_is_passed_on():
    told, last_error = [], "socketStartConnect: Connect to 192.0.2.7<41234> failed : No route to host"
    with pytest.raises(Regroup):
        sum_failing_with(f"{SYSTEM}\nLast error:\n{last_error}\nException raised from check at x.cpp", told)
    assert told[0].endswith(last_error)
