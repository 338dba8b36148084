"""A large fleet of simulated hosts on one production server, with a long queue and open dashboards.

python -m benchmarks.scale [--hosts 500] [--queued 10000] [--dashboards 20] [--minutes 10] [--calls 5]

`--calls` is of the API, each second. The server, PostgreSQL, Redis and the load all share this machine.
"""

import argparse
import asyncio
import contextlib
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import httpx2
import numpy
import psutil
import psycopg
import uvloop

from benchmarks.scale import people
from benchmarks.scale.client import Client, Timings
from benchmarks.scale.hosts import CARDS, Host
from tests.support import services
from tests.support.lab import Lab

PEOPLE, SWEEP = 10, 100
PAGES = ["/", "/jobs", "/", "/timeline", "/", "/jobs/1", "/", "/nodes/host-0000", "/", "/jobs"]


class Run:
    def __init__(self, lab: Lab, database_url: str, options: argparse.Namespace) -> None:
        self._lab, self._options, self._timings = lab, options, Timings()
        self._database = psycopg.connect(database_url, autocommit=True)
        self._chance = random.Random(0)
        tokens = [lab.connection.token, *(lab.add_person(f"person-{number}") for number in range(1, PEOPLE))]
        self._people = [Client(lab.url, self._timings, {"Authorization": f"Bearer {one}"}) for one in tokens]
        self._hosts = [Host(number, lab.url, self._timings) for number in range(options.hosts)]
        with httpx2.Client(trust_env=False) as browser:
            browser.get(lab.printed_link)
            self._cookie = "; ".join(f"{name}={value}" for name, value in browser.cookies.items())

    def _count(self, rows: str) -> int:
        return self._database.execute(f"SELECT count(*) FROM {rows}").fetchall()[0][0]

    def _jobs(self, state: str) -> int:
        return self._count(f"jobs_job WHERE state = '{state}'")

    async def play(self) -> None:
        options, began_s = self._options, time.monotonic()
        token = self._lab.post("/join-tokens", uses=options.hosts)["token"]
        await self._queue(options.queued + options.hosts * CARDS * 7 // 8)
        async with asyncio.TaskGroup() as tasks:
            running = []
            for host in self._hosts:
                await host.enrol(token)
                running.append(tasks.create_task(host.run()))
            await self._settle()
            await self._queue(
                options.queued + 3 * options.hosts - self._jobs("queued")
            )  # More end than come.
            print(f"Enrolled and filled in {time.monotonic() - began_s:.0f} s.", flush=True)
            for number in range(options.dashboards):
                page = PAGES[number % len(PAGES)]
                running.append(
                    tasks.create_task(
                        people.keep_dashboard_open(self._lab.url, self._cookie, page, self._timings)
                    )
                )
                await asyncio.sleep(0.25)
            calls = people.keep_calling(
                self._people, self._count("jobs_job"), options.hosts, self._chance, options.calls
            )
            running.append(tasks.create_task(calls))
            await self._measure()
            for task in running:
                task.cancel()

    async def _queue(self, count: int) -> None:
        for _ in range(0, count, SWEEP):
            sweep = {"env": {"LR": "{lr}"}, "sweep": {"lr": list(range(SWEEP))}, "wait_for_hardware": True}
            person = self._chance.choice(self._people)
            await person.call("filling", "/api/v1/sweeps", people.draw_job(self._chance) | sweep)

    async def _settle(self) -> None:
        """Until the cards are taken, and what was placed has started."""
        while True:
            await asyncio.sleep(5)
            free = self._count("inventory_gpu WHERE booked_ppm = 0")
            starting = self._count("jobs_launch WHERE state IN ('pending', 'preparing')")
            print(f"{free:,} cards are free, and {starting:,} jobs are starting.", file=sys.stderr)
            if max(free, starting) <= 0.03 * CARDS * len(self._hosts):
                return

    async def _measure(self) -> None:
        self._timings.seconds.clear()
        ended, cpu_s, began_s = sum(host.ended for host in self._hosts), self._usage()[0], time.monotonic()
        for step in range(11):
            await asyncio.sleep(began_s + step * self._options.minutes * 6 - time.monotonic())
            memory = ", ".join(f"{part} {mb:,.0f}" for part, mb in self._usage()[1].items())
            jobs = f"{self._jobs('running'):,} running, {self._jobs('queued'):,} queued"
            print(f"{time.monotonic() - began_s:4.0f} s: {jobs}; MiB of PSS: {memory}", flush=True)
        took_s = time.monotonic() - began_s
        print(
            "Cores in use:",
            ", ".join(f"{part} {s / took_s:.2f}" for part, s in (self._usage()[0] - cpu_s).items()),
        )
        ended = sum(host.ended for host in self._hosts) - ended
        print(f"{ended:,} jobs ended on {len(self._hosts) * CARDS:,} simulated cards.")
        offline = self._count("inventory_nodeevent WHERE text = 'Went offline.'")
        silence_s = max(host.longest_silence_s for host in self._hosts)
        print(f"Since enrolling: {offline} host(s) went offline; the longest silence was {silence_s:.1f} s.")
        seconds = self._timings.seconds
        seconds["API: all"] = [
            one for label, some in seconds.items() if label.startswith("API") for one in some
        ]
        print(f"{'':32}{'calls':>8}{'p50 ms':>8}{'p95 ms':>8}{'p99 ms':>8}")
        for label, some in sorted(pair for pair in seconds.items() if pair[1]):
            print(
                f"{label:32}{len(some):8}",
                *(f"{1000 * s:7.0f}" for s in numpy.percentile(some, [50, 95, 99])),
            )
        print(f"{len(self._timings.failures)} request(s) failed.", *self._timings.failures[:10], sep="\n")

    def _usage(self) -> tuple[Counter[str], Counter[str]]:
        """CPU seconds and MiB, by part. The server starts the processes with a role of their own first."""
        cpu_s, mb = Counter[str](), Counter[str]()
        planner, forecaster, heartbeats, overviews, previews, *_ = sorted(
            psutil.Process(self._lab.server.popen.pid).children(), key=lambda one: one.pid
        )
        for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                part = {"postgres": "PostgreSQL", "redis-server": "Redis"}.get(process.name(), "requests")
                part = {
                    planner: "planner",
                    forecaster: "forecaster",
                    heartbeats: "heartbeats",
                    overviews: "overviews",
                    previews: "previews",
                    psutil.Process(): "load",
                }.get(process, part)
                cpu_s[part] += sum(process.cpu_times()[:4])
                mb[part] += process.memory_full_info().pss / 2**20
        return cpu_s, mb


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name, default in {
        "hosts": 500,
        "queued": 10_000,
        "dashboards": 20,
        "minutes": 10.0,
        "calls": 5.0,
    }.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        services.stack() as stack,
        Lab(Path(folder), env=stack.env, command="server") as lab,
    ):
        print(f"The server is at {lab.url}, with its home in {lab.home}.", flush=True)
        uvloop.run(Run(lab, stack.database.url, options).play())


if __name__ == "__main__":
    main()
