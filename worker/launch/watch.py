"""Watching a running launch that has a port or an idle limit, and stopping it when it is no use."""

import contextlib
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

import httpx2

from gpufleet import wire
from gpufleet.service_spec import ServiceSpec
from gpufleet.spec import JobSpec
from gpufleet.states import Reason
from gpufleet.units import show_duration
from worker.supervisor import processes
from worker.supervisor.folder import now_s

if TYPE_CHECKING:
    from worker.launch.runner import Launch

LOOK_EVERY_S, WHILE_STARTING_S = 1.0, 0.2
# A program that reloads itself is away for a moment.
MAY_BE_AWAY_S = 30.0
WARNING_S = 600.0
CPU_WINDOW_S, BUSY_CORES = 5.0, 0.1


@contextlib.contextmanager
def watching(launch: "Launch") -> Iterator[None]:
    """Watch the launch during the block, if it needs that."""
    over, port = threading.Event(), (launch.folder.read("run") or {}).get("port")
    if launch.order and (port or launch.order.spec.get("idle_limit")):
        watch = _Watch(launch, JobSpec.parse(launch.order.spec), port)
        threading.Thread(target=watch.run, args=[over], name=f"watch-{launch.id}", daemon=True).start()
    try:
        yield
    finally:
        over.set()


class _Watch:
    def __init__(self, launch: "Launch", spec: JobSpec, port: int | None) -> None:
        self._launch, self._port = launch, port
        self._service, self._limit_s = spec.service or ServiceSpec(), spec.idle_limit
        self._is_starting, self._has_warned = bool(port), False
        self._answered_s = now_s()
        self._cpu = (now_s(), 0.0)

    def run(self, over: threading.Event) -> None:
        self._launch.activity.touch()
        while not over.wait(WHILE_STARTING_S if self._is_starting else LOOK_EVERY_S):
            try:
                if (supervisor := self._launch.supervisor()) and not self._launch.is_stopping:
                    self._check_port(supervisor.pid)
                    self._check_idleness(supervisor.pid)
            except Exception as error:
                self._launch.complain(error)

    def _check_port(self, supervisor_pid: int) -> None:
        if self._port is None:
            return
        address = self._launch.ports.address_of(self._port, supervisor_pid)
        problem = (
            "nothing of it listens on $PORT" if address is None else self._is_starting and self._ask(address)
        )
        if not problem:
            self._is_starting, self._answered_s = False, now_s()
            self._launch.add_notice(wire.READY_NOTICE, "It is ready, and answers on its port.")
        elif self._is_starting and now_s() > self._answered_s + self._service.ready_within:
            within = show_duration(self._service.ready_within)
            advice = "Have it listen there, or raise service.ready_within."
            self._launch.stop(Reason.SETUP_FAILED, f"It was not ready within {within}: {problem}. {advice}")
        elif not self._is_starting and now_s() > self._answered_s + MAY_BE_AWAY_S:
            away = show_duration(MAY_BE_AWAY_S)
            self._launch.stop(Reason.SILENCE_LIMIT, f"It has not listened on its port for {away}.")

    def _ask(self, address: str) -> str:
        """Say why the readiness check fails, or return an empty string."""
        if not (path := self._service.ready_path):
            return ""
        url = httpx2.URL(scheme="http", host=address, port=self._port, raw_path=path.encode())
        try:
            with httpx2.stream("GET", url, timeout=5, trust_env=False, verify=False) as answer:
                return f"GET {path} gives {answer.status_code}" * (answer.status_code >= 400)
        except httpx2.TransportError as error:
            return f"GET {path} gets no answer ({error})"

    def _check_idleness(self, supervisor_pid: int) -> None:
        if not self._limit_s:
            return
        activity = self._launch.activity
        # Nobody can connect while the server is away.
        if self._is_starting or self._has_computed(supervisor_pid) or not self._launch.is_in_contact():
            activity.touch()
        left_s, limit = self._limit_s - activity.idle_s, show_duration(self._limit_s)
        if left_s > min(WARNING_S, self._limit_s / 3):
            self._has_warned = False
        elif not self._has_warned:
            self._has_warned = True
            said = f"It is idle, and ends in {show_duration(max(1, left_s))} unless it is used."
            self._launch.add_notice(f"{wire.WARNING_NOTICE}idle {now_s():.0f}", said)
        elif left_s <= 0:
            said = f"It had no connection, request or work for {limit}, its idle_limit, so it was ended."
            if ((self._launch.folder.read("run") or {}).get("terminal") or {}).get("argv"):
                self._launch.stop(Reason.SILENCE_LIMIT, f"{said} Its command had not finished.")
            else:
                self._launch.stop(Reason.EXPIRED, said)

    def _has_computed(self, supervisor_pid: int) -> bool:
        since_s, before_s = self._cpu
        if (elapsed_s := now_s() - since_s) < min(CPU_WINDOW_S, (self._limit_s or 0) / 3):
            return False
        own = {one.pid: one for one in processes.descendants(supervisor_pid)}
        own |= {one.pid: one for one in processes.marked_with(str(self._launch.id))}
        self._cpu = now_s(), sum(process.cpu_s for process in own.values())
        return self._cpu[1] - before_s > BUSY_CORES * elapsed_s
