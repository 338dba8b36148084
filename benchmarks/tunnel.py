"""The tunnel beside OpenSSH on loopback, and the server beside 200 open or stalled sessions.

python -m benchmarks.tunnel [--sessions 200] [--rounds 3]

It needs root, for sshd. The two sides take turns, under `gpufleet up` and then under `gpufleet server`.
"""

import argparse
import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import httpx2
import numpy
import pexpect

from gpufleet import wire
from gpufleet.files import raise_open_file_limit
from tests.support import services, stalls
from tests.support.lab import Lab, Process, free_port
from tests.support.programs import program
from tests.support.waiting import until

KEYSTROKES, SENT_BYTES = 300, 1024**3
SOURCE = f"""
import socket
listener, block = socket.create_server(("127.0.0.1", 0)), bytes(1 << 20)
print("port", listener.getsockname()[1])
while True:
    with listener.accept()[0] as peer:
        for _ in range({SENT_BYTES} >> 20):
            peer.sendall(block)
"""
# It echoes by itself, as a shell's line editor does.
ECHOING = "stty raw -echo; echo ready; exec cat"


@contextlib.contextmanager
def openssh(folder: Path) -> Iterator[list[str]]:
    """Yield the words of an ssh that logs in to an sshd of our own."""
    for name in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / name], check=True)
    Path("/run/sshd").mkdir(exist_ok=True)
    port = free_port()
    options = [
        "ListenAddress=127.0.0.1",
        f"AuthorizedKeysFile={folder}/user.pub",
        "StrictModes=no",
        "PidFile=none",
    ]
    argv = [program("sshd", "openssh-server"), "-De", "-f/dev/null", f"-p{port}", f"-h{folder}/host"]
    daemon = Process([*argv, *(f"-o{one}" for one in options)], None, folder / "sshd.log")
    try:
        until(lambda: "listening" in daemon.output)
        trusting = ["-oStrictHostKeyChecking=no", "-oUserKnownHostsFile=/dev/null", "-oLogLevel=ERROR"]
        yield ["ssh", "-F/dev/null", f"-i{folder}/user", f"-p{port}", *trusting, "127.0.0.1"]
    finally:
        daemon.kill()


def echoes_ms(argv: list[object], env: dict[str, str]) -> list[float]:
    terminal, found = pexpect.spawn(str(argv[0]), list(map(str, argv[1:])), env=env), []
    terminal.expect("ready\r?\n")
    for _ in range(KEYSTROKES):
        time.sleep(0.01)
        began_s = time.perf_counter()
        os.write(terminal.child_fd, b"x")
        assert os.read(terminal.child_fd, 100) == b"x"
        found.append(1000 * (time.perf_counter() - began_s))
    terminal.close(force=True)
    return found


def forwarded_mb_per_s(argv: list[object], port: int, lab: Lab) -> float:
    def connected() -> socket.socket | None:
        with contextlib.suppress(ConnectionRefusedError):
            return socket.create_connection(("127.0.0.1", port))
        return None

    forward, received, buffer = Process(argv, lab.env, lab.folder / "forward.log"), 0, bytearray(1 << 20)
    with until(connected) as peer:
        began_s = time.perf_counter()
        while count := peer.recv_into(buffer):
            received += count
        took_s = time.perf_counter() - began_s
    forward.kill()
    assert received == SENT_BYTES
    return received / took_s / 1e6


def beside_openssh(lab: Lab, ssh: list[str], rounds: int) -> None:
    job = lab.submit([sys.executable, "-c", SOURCE])
    source = lab.printed(job, r"port (\d+)\n")[1]
    echoes: dict[str, list[float]] = {"gpufleet": [], "OpenSSH": []}
    rates: dict[str, list[float]] = {"gpufleet": [], "OpenSSH": []}
    for _ in range(rounds):
        echoes["gpufleet"] += echoes_ms([lab.program, "exec", job, ECHOING], lab.env)
        echoes["OpenSSH"] += echoes_ms([*ssh, "-t", ECHOING], lab.env)
        port = free_port()
        rates["gpufleet"].append(
            forwarded_mb_per_s([lab.program, "forward", job, f"{port}:{source}"], port, lab)
        )
        port = free_port()
        rates["OpenSSH"].append(forwarded_mb_per_s([*ssh, "-N", f"-L{port}:127.0.0.1:{source}"], port, lab))
    for name in echoes:
        median, p95 = numpy.percentile(echoes[name], [50, 95])
        each = ", ".join(f"{rate:.0f}" for rate in rates[name])
        print(f"{name}: an echo takes {median:.2f} ms (p95 {p95:.2f}); a forward moves {each} MB/s")
    print(
        f"Median forward: {numpy.median(rates['gpufleet']) / numpy.median(rates['OpenSSH']):.2f} of OpenSSH's"
    )
    lab.post(f"/jobs/{job}/cancel")


def responsiveness(lab: Lab, probe: httpx2.Client) -> dict[str, float]:
    """Time API calls, a stand-in node's heartbeats, and the gaps between the real node's."""
    sync = wire.Sync(protocol=wire.PROTOCOL, reading=wire.HostReading(cpus=1, cards=[]), launches=[])
    sync.facts = wire.HostFacts(hostname="probe", address="", version="", enforcement="")
    calls_ms, beats_ms, seen = [], [], set()
    for _ in range(200):
        for path in ("/jobs/1", "/jobs?limit=10", "/nodes/birch"):
            began_s = time.perf_counter()
            answer = lab.http.get(path).raise_for_status()
            calls_ms.append(1000 * (time.perf_counter() - began_s))
        seen.add(numpy.datetime64(answer.json()["last_seen_at"].removesuffix("Z")))
        began_s = time.perf_counter()
        probe.post("/worker/sync", content=sync.model_dump_json()).raise_for_status()
        beats_ms.append(1000 * (time.perf_counter() - began_s))
        time.sleep(0.05)
    return {
        "API median, ms": float(numpy.median(calls_ms)),
        "API p95, ms": float(numpy.percentile(calls_ms, 95)),
        "heartbeat median, ms": float(numpy.median(beats_ms)),
        "heartbeat p95, ms": float(numpy.percentile(beats_ms, 95)),
        "longest gap in the host's heartbeats, s": float(
            max(numpy.diff(sorted(seen))) / numpy.timedelta64(1, "s")
        ),
    }


def beside_sessions(lab: Lab, count: int) -> None:
    credential, joining = "c" * 40, {"Authorization": f"Bearer {lab.post('/join-tokens')['token']}"}
    node = {"protocol": wire.PROTOCOL, "name": "probe", "credential": credential}
    job = lab.wait_for(lab.submit("sleep 3600"), lambda job: job["started_at"])["id"]
    lab.http.post("/worker/enrol", headers=joining, json=node).raise_for_status()
    probe = lab.connection.open()
    probe.headers.update({"Authorization": f"Bearer {credential}", wire.MACHINE_HEADER: "probe"})
    before = responsiveness(lab, probe)
    with (
        stalls.stalled_commands(lab.connection, job, count // 2) as stalled,
        stalls.stalled_commands(lab.connection, job, count // 2, ["cat"]) as idle,
    ):
        time.sleep(45)  # Past a ping and its timeout.
        during = responsiveness(lab, probe)
        still = sum(not stream.closed.is_set() for stream in stalled + idle)
    time.sleep(5)
    after = responsiveness(lab, probe)
    print(f"Before, with {still} sessions still open at the end, and after:")
    for what in before:
        print(f"  {what}: {before[what]:.2f}, {during[what]:.2f}, {after[what]:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--sessions", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    raise_open_file_limit()
    for command in ("up", "server"):
        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as exits:
            lab = exits.enter_context(services.lab_under(command, Path(folder)))
            lab.add_worker("birch")
            print(f"gpufleet {command}")
            beside_openssh(lab, exits.enter_context(openssh(Path(folder))), options.rounds)
            beside_sessions(lab, options.sessions)


if __name__ == "__main__":
    main()
