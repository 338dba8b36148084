"""A simulated host. It enrols, syncs, claims and reads its Redis queue as a worker does, and runs nothing."""

import asyncio
import base64
import contextlib
import json
import random
import secrets
import time
from typing import Any

import redis.asyncio

from benchmarks.scale.client import Client, Timings
from gpufleet import wire

CARDS = 8
TYPES = {"h100": 81559, "a100": 40960, "rtx-4090": 24564, "rtx-3090": 24576}
MEAN_JOB_S, LINE_EVERY_S = 1200, 10
API = "/api/v1/worker"


class Launch:
    def __init__(self, order: dict[str, Any]) -> None:
        self.cards = {card["uuid"]: card["vram_mb"] or 16000 for card in order["cards"]}
        self.began_s = time.monotonic()
        self.length_s = random.Random(order["job_id"]).expovariate(1 / MEAN_JOB_S)
        self.reason, self.log, self.lines, self.offset = "completed", bytearray(), 0, 0

    def report(self, launch_id: str) -> dict[str, Any]:
        age_s = time.monotonic() - self.began_s
        while self.lines * LINE_EVERY_S < min(age_s, self.length_s):
            self.lines += 1
            steps = int(self.length_s // LINE_EVERY_S) + 1
            self.log += f"step {self.lines}/{steps} loss {1 / self.lines:.4f}\n".encode()
        data = base64.b64encode(self.log[self.offset :]).decode()
        report = {
            "id": launch_id,
            "state": "running",
            "age_s": age_s,
            "log": {"offset": self.offset, "data": data, "size": len(self.log)},
            "metrics": {"offset": 0, "size": 0},
            "ram_mb": 6000,
            "peak_ram_mb": 6000,
            "peak_vram_mb": max(self.cards.values(), default=None),
        }
        if age_s >= self.length_s:
            report |= {
                "state": "ended",
                "ending": {"reason": self.reason, "exit_code": 0, "duration_s": age_s},
            }
        return report


class Host:
    def __init__(self, number: int, url: str, timings: Timings) -> None:
        self.name, self._url, self._timings = f"host-{number:04}", url, timings
        self._chance, self._type = random.Random(number), list(TYPES)[number % len(TYPES)]
        self._credential, self._news = secrets.token_hex(24), asyncio.Event()
        self._server = Client(
            url, timings, {"Authorization": f"Bearer {self._credential}", wire.MACHINE_HEADER: self.name}
        )
        self.launches: dict[str, Launch] = {}
        self._claims: dict[str, asyncio.Task[None]] = {}
        self.ended = 0
        self.longest_silence_s = 0.0

    async def enrol(self, token: str) -> None:
        joining = Client(
            self._url, self._timings, {"Authorization": f"Bearer {token}", "Connection": "close"}
        )
        body = {"protocol": wire.PROTOCOL, "name": self.name, "credential": self._credential}
        assert await joining.call("host: enrol", f"{API}/enrol", body)

    async def run(self) -> None:
        facts: Any = {
            "hostname": self.name,
            "address": "10.0.0.1",
            "version": "simulated",
            "enforcement": "none",
        }
        facts["isolates_everyone"], listening, heard_s = True, None, None
        while True:
            self._news.clear()
            reports = [launch.report(pk) for pk, launch in self.launches.items()]
            message = {
                "protocol": wire.PROTOCOL,
                "facts": facts,
                "reading": self._read(),
                "launches": reports,
            }
            if not (answer := await self._server.call("host: sync", f"{API}/sync", message)):
                await asyncio.sleep(1)
                continue
            reply, facts, now_s = json.loads(answer), None, time.monotonic()
            self.longest_silence_s, heard_s = max(self.longest_silence_s, now_s - (heard_s or now_s)), now_s
            listening = listening or asyncio.create_task(self._listen(reply["broker_url"], reply["queue"]))
            self._obey({wanted["id"]: wanted for wanted in reply["launches"]}, {one["id"] for one in reports})
            ends_s = [
                launch.began_s + launch.length_s - time.monotonic() for launch in self.launches.values()
            ]
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(max(0.01, min([reply["interval_s"], *ends_s]))):
                    await self._news.wait()

    async def _listen(self, url: str, queue: str) -> None:
        broker = redis.asyncio.from_url(url, socket_timeout=None)
        while True:
            message = json.loads((await broker.brpop([queue]))[1])
            if message["headers"]["task"] == wire.LAUNCH_TASK:
                self._take_up(json.loads(base64.b64decode(message["body"]))[0][0])
            else:
                self._news.set()

    def _obey(self, wanted: dict[str, Any], told: set[str]) -> None:
        for pk in told - wanted.keys():
            del self.launches[pk]
            self.ended += 1
        for pk, want in wanted.items():
            if launch := self.launches.get(pk):
                launch.offset = want["log_offset"]
                if want["stop"]:
                    launch.length_s, launch.reason = 0, want["stop"]
            else:
                self._take_up(pk)

    def _take_up(self, pk: str) -> None:
        async def claim() -> None:
            if order := await self._server.call("host: claim", f"{API}/launches/{pk}/claim", {"nonce": pk}):
                self.launches[pk] = Launch(json.loads(order))
                self._news.set()
            del self._claims[pk]

        if pk not in self._claims and pk not in self.launches:
            self._claims[pk] = asyncio.create_task(claim())

    def _read(self) -> dict[str, Any]:
        chance, cards = self._chance, []
        for index in range(CARDS):
            uuid = f"SIM-{self.name}-{index}"
            processes = [
                {
                    "pid": 4000 + index,
                    "vram_mb": launch.cards[uuid],
                    "user": "lab",
                    "command": "python",
                    "launch": pk,
                }
                for pk, launch in self.launches.items()
                if uuid in launch.cards
            ]
            busy = chance.randint(60, 100) if processes else 0
            cards.append(
                {
                    "uuid": uuid,
                    "index": index,
                    "type": self._type,
                    "simulated": True,
                    "vram_total_mb": TYPES[self._type],
                    "vram_used_mb": sum(process["vram_mb"] for process in processes),
                    "utilization_pct": busy,
                    "temperature_c": 35 + busy // 3,
                    "power_w": 60 + 3 * busy,
                    "processes": processes,
                }
            )
        return {
            "cpus": 64,
            "cpu_pct": chance.randint(5, 60),
            "ram_total_mb": 524288,
            "ram_available_mb": 500000 - 6000 * len(self.launches) - chance.randint(0, 999),
            "disk_free_mb": 2_000_000,
            "cards": cards,
        }
