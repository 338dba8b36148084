"""Network namespaces on one bridge, as hosts on a switch. Needs root, ip and tc."""

import ctypes
import json
import os
import secrets
import subprocess

from tests.support.programs import program

INTERFACE = "eth0"
_CLONE_NEWNET = 0x40000000


def _run(command):
    return subprocess.run(command.split(), check=True, capture_output=True, text=True).stdout


def enter(namespace):
    """Moves this thread into the namespace."""
    with open(f"/run/netns/{namespace}") as file:
        if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), _CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


class Network:
    """The bridge has a namespace of its own, so the machine's network is left as it is."""

    def __init__(self, hosts, rate_mbit=None):
        self._switch = f"gpufleet-{secrets.token_hex(4)}"
        self.namespaces = [f"{self._switch}-{host}" for host in range(hosts)]
        self._rate_mbit = rate_mbit

    def __enter__(self):
        try:
            self._build()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for namespace in (*self.namespaces, self._switch):
            subprocess.run(["ip", "netns", "delete", namespace], capture_output=True)

    @staticmethod
    def address(host):
        return f"10.213.0.{host + 1}"

    def cut(self, host):
        """Packets vanish, as when a cable is pulled further along. The host's own link stays up."""
        _run(f"ip -n {self._switch} link set port{host} nomaster")

    def mend(self, host):
        _run(f"ip -n {self._switch} link set port{host} master switch")

    def shape(self, host, rate_mbit, interface=INTERFACE):
        """Limits what the host sends."""
        shape = f"tbf rate {rate_mbit}mbit burst 128kb latency 50ms"
        _run(f"tc -n {self.namespaces[host]} qdisc add dev {interface} root {shape}")

    def firewall(self, host, rule):
        """Applies an nftables rule to what reaches the host."""
        chain = "chain input { type filter hook input priority 0; " + rule + "; }"
        command = [*self.prefix(host), program("nft", "nftables"), "-f", "-"]
        subprocess.run(command, input=f"table inet firewall {{ {chain}; }}", text=True, check=True)

    def prefix(self, host):
        """Put before a command to run it on the host."""
        return ["nsenter", f"--net=/run/netns/{self.namespaces[host]}"]

    def bytes_sent(self):
        """By all hosts, as their interfaces count it."""
        links = [_run(f"ip -n {namespace} -j -s link show {INTERFACE}") for namespace in self.namespaces]
        return sum(json.loads(link)[0]["stats64"]["tx"]["bytes"] for link in links)

    def _build(self):
        _run(f"ip netns add {self._switch}")
        _run(f"ip -n {self._switch} link add switch up type bridge")
        for host, namespace in enumerate(self.namespaces):
            _run(f"ip netns add {namespace}")
            _run(
                f"ip -n {self._switch} link add port{host} type veth peer name {INTERFACE} netns {namespace}"
            )
            _run(f"ip -n {self._switch} link set port{host} master switch up")
            _run(f"ip -n {namespace} address add {self.address(host)}/24 dev {INTERFACE}")
            _run(f"ip -n {namespace} link set {INTERFACE} up")
            _run(f"ip -n {namespace} link set lo up")
            if self._rate_mbit:
                self.shape(host, self._rate_mbit)
