"""The link test's two parts, across network namespaces with real faults, and the causes that they lead to."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from fleet.diagnostics import link_failures
from tests.support import netns
from tests.support.programs import needs_root, program
from worker.in_job import link_test

PORT = 29500
# By the firewall of the second host, or else the address that it is said to have.
FAULTS = {
    f"tcp dport {PORT} drop": ("filtered", "packets are dropped"),
    f"tcp dport {PORT} reject with icmpx type admin-prohibited": ("unreachable", "a firewall rejects it"),
    f"ct state new tcp dport != {PORT} reject with tcp reset": ("refused", "ddp.backend: server"),
    "meta length > 1000 drop": ("stalled", "MTU"),
    "10.213.0.99": ("wrong_address", "It has 10.213.0.2"),
    "127.0.0.1": ("wrong_address", "leads to ash itself"),
}


def run_both(addresses, namespaces, interface, timeout_s=5):
    def part(rank):
        netns.enter(namespaces[rank])
        settings = link_test.Settings(rank, addresses, PORT, "key", 0.1, timeout_s, interface)
        return link_test.run(settings)

    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(part, (0, 1)))


def run_with(fault):
    with netns.Network(2) as network:
        if not (is_address := fault[0].isdigit()):
            network.firewall(1, fault)
        addresses = [network.address(0), fault if is_address else network.address(1)]
        return run_both(addresses, network.namespaces, netns.INTERFACE)


@pytest.fixture(scope="module")
def reports():
    """Each fault takes its time-out to show, so all run at once."""
    needs_root("make network namespaces")
    program("ip", "iproute2"), program("nft", "nftables")
    with ThreadPoolExecutor(len(FAULTS)) as threads:
        return dict(zip(FAULTS, threads.map(run_with, FAULTS), strict=True))


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_between_two_hosts_is_named(reports, fault):
    ash, birch = reports[fault]
    failure = link_failures.Dialled(**ash["dialled"]).failure
    cause, said = link_failures.explain(failure, link_failures.Listened(**birch["listened"]), "ash", "birch")
    assert (cause, FAULTS[fault][1] in said) == (FAULTS[fault][0], True), said
    assert "failure" not in birch["dialled"] and birch["dialled"]["mbit_per_s"] > 0
    assert bool(ash["dialled"].get("mbit_per_s")) == failure.is_picked


def test_two_nodes_on_one_machine_take_turns_at_the_port():
    needs_root("make a network namespace, where the port is free")
    with netns.Network(1) as network:
        parts = run_both(["127.0.0.1"] * 2, network.namespaces * 2, "lo", timeout_s=20)
    assert [("failure" in part["dialled"], part["dialled"]["mbit_per_s"] > 0) for part in parts] == [
        (False, True)
    ] * 2
