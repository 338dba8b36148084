"""The running guest: booting it under QEMU's software emulation, and running commands in it over SSH."""

import contextlib
import socket
import subprocess
import threading
from pathlib import Path

import psutil

from benchmarks.guest.disk import Builder, call
from tests.support.lab import free_port
from tests.support.waiting import until


class Guest:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @property
    def _qemu(self) -> psutil.Process | None:
        with contextlib.suppress(FileNotFoundError, psutil.NoSuchProcess):
            process = psutil.Process(int((self.folder / "qemu.pid").read_text()))
            return process if str(self.folder / "qemu.pid") in process.cmdline() else None
        return None

    def boot(self, builder: Builder, python: Path | None) -> None:
        """Start the guest from a fresh copy of its disk, unless an earlier run left it up."""
        key = self.folder / "key"
        if not key.exists():
            call("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key)
        disk, kernel, initrd = builder.guest(key.with_suffix(".pub").read_text(), python)
        if not self._qemu:
            (self.folder / "port").write_text(str(port := free_port()))
            call("cp", "--sparse=always", disk, used := self.folder / "used.raw")
            call(
                *("nice", "qemu-system-x86_64", "-accel", "tcg", "-cpu", "Nehalem", "-smp", 2, "-m", "6G"),
                *("-kernel", kernel, "-initrd", initrd),
                *("-append", "root=/dev/vda rw console=ttyS0 mitigations=off"),
                *("-drive", f"file={used},format=raw,if=virtio,cache=unsafe", "-device", "virtio-rng-pci"),
                *("-nic", f"user,model=virtio-net-pci,ipv6=off,hostfwd=tcp:127.0.0.1:{port}-:22"),
                *("-display", "none", "-serial", f"file:{self.folder}/console.log"),
                *("-daemonize", "-pidfile", self.folder / "qemu.pid"),
            )
        until(
            lambda: self.succeeds("test ! -e /run/nologin"), f"the guest: see {self.folder}/console.log", 900
        )

    def shut_down(self) -> None:
        if qemu := self._qemu:
            qemu.terminate()
            until(lambda: not self._qemu, "QEMU to end")

    def _ssh(self, *words: str) -> list[str]:
        options = {
            "StrictHostKeyChecking": "no",
            "UserKnownHostsFile": "/dev/null",
            "LogLevel": "error",
            "BatchMode": "yes",
            "ConnectTimeout": 60,
            "ControlMaster": "auto",
            "ControlPath": self.folder / "ssh",
            "ControlPersist": "yes",
        }
        reach = ["-F", "none", "-i", str(self.folder / "key"), "-p", (self.folder / "port").read_text()]
        return [
            "ssh",
            *reach,
            *(f"-o{key}={value}" for key, value in options.items()),
            "root@127.0.0.1",
            *words,
        ]

    def run(self, script: str, stdin: bytes = b"") -> str:
        """Run shell lines as root, and return their output. Raise if one fails."""
        result = subprocess.run(self._ssh(f"exec 2>&1; set -e; {script}"), input=stdin, capture_output=True)
        output = (result.stdout + result.stderr).decode(errors="replace").strip()
        if result.returncode:
            raise AssertionError(f"In the guest, this failed: {script}\n{output[-6000:]}")
        return output

    def run_on_file(self, command: str, file: Path) -> str:
        """Run a command with a large file as its input. That goes around SSH, which is slow when emulated."""
        with socket.create_server(("127.0.0.1", 0)) as server, file.open("rb") as opened:

            def send() -> None:
                with server.accept()[0] as connection:
                    connection.sendfile(opened)

            threading.Thread(target=send, daemon=True).start()
            # To the guest, this address is the host's loopback.
            return self.run(f"cat < /dev/tcp/10.0.2.2/{server.getsockname()[1]} | {command}")

    def succeeds(self, script: str) -> bool:
        return subprocess.run(self._ssh(script), input=b"", capture_output=True).returncode == 0

    def share_port(self, port: int) -> None:
        """Make a port of this machine's loopback answer on the guest's."""
        call(*self._ssh("-O", "forward", "-R", f"{port}:127.0.0.1:{port}"))
