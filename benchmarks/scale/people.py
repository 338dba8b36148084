"""What people do meanwhile: dashboards that refresh as live.js does, and calls to the API."""

import asyncio
import json
import random
import re
import time
from typing import Any

from websockets.asyncio.client import connect

from benchmarks.scale.client import Client, Timings

SHAPES = (
    [{"gpus": 1}] * 5 + [{"vram": "8GiB"}] * 2 + [{"gpus": 2}, {"gpus": 1, "gpu_types": ["h100", "a100"]}]
)
SHAPES = [*SHAPES, *SHAPES, {"gpus": 4}, {"gpus": 8}]


def draw_job(chance: random.Random) -> dict[str, Any]:
    return {
        "command": ["python", f"train_{chance.randrange(20)}.py", "--seed", str(chance.randrange(1000))],
        "resources": chance.choice(SHAPES) | {"cpus": chance.choice([1, 4])},
        "priority": chance.choice([50, 50, 50, 30]),
        "retries": chance.choice([0, 2]),
    }


async def keep_dashboard_open(url: str, cookie: str, path: str, timings: Timings) -> None:
    browser = Client(url, timings, {"Cookie": cookie})
    page = (await browser.call("page: first load", path) or b"").decode()
    pause_s = max(400, int(re.findall(r'data-pause-ms="(\d+)"', page)[0])) / 1000
    parts = re.findall(r'data-topics="([^"]+)" hx-get="([^"]+)"', page)
    assert parts, f"{path} has no live region"
    due = {query: asyncio.Event() for _, query in parts}

    async def refresh(query: str) -> None:
        while await due[query].wait():
            due[query].clear()
            began_s = time.monotonic()
            await browser.call(f"page: {re.sub(r'(?<=s/).*', '…', path)}", path + query)
            await asyncio.sleep(max(pause_s, 3 * (time.monotonic() - began_s)))

    address = f"{url.replace('http', 'ws')}/live"
    async with (
        connect(address, origin=url, additional_headers={"Cookie": cookie}, proxy=None) as socket,
        asyncio.TaskGroup() as tasks,
    ):

        async def tick() -> None:
            while True:
                await socket.send("{}")
                for event in due.values():
                    event.set()
                await asyncio.sleep(5)

        for work in (tick(), *map(refresh, due)):
            tasks.create_task(work)
        async for message in socket:
            changed = set(json.loads(message))
            for topics, query in parts:
                if changed.intersection(topics.split()):
                    due[query].set()
        raise AssertionError("the server closed a dashboard's socket")


async def keep_calling(
    people: list[Client], jobs: int, hosts: int, chance: random.Random, per_s: float
) -> None:
    """At random times, however slow the answers are."""
    mix = {
        "POST /jobs": 25,
        "POST /jobs/preview": 1,
        "GET /jobs/{id}": 36,
        "GET /jobs": 10,
        "GET /jobs?state=running": 5,
        "GET /jobs/{id}/logs": 15,
        "GET /nodes/{name}": 5,
        "GET /nodes": 3,
    }
    async with asyncio.TaskGroup() as tasks:
        while True:
            await asyncio.sleep(chance.expovariate(per_s))
            [route] = chance.choices(list(mix), list(mix.values()))
            method, path = route.format(
                id=chance.randint(1, jobs), name=f"host-{chance.randrange(hosts):04}"
            ).split()
            body = draw_job(chance) if method == "POST" else None
            person = people[0] if "logs" in path else chance.choice(people)
            tasks.create_task(person.call(f"API: {route}", f"/api/v1{path}", body))
