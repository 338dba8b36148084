"""Real jobs through real faults, on PostgreSQL and Redis; then every promise is checked.

python -m benchmarks.faults [--jobs 1000] [--faults 110] [--seed 0] [--keep FOLDER]

Needs root, gcc, iproute2, PostgreSQL and Redis. The cards are simulated. Faults overlap, and the seed fixes
the jobs and the faults but not their timing.
"""

import argparse
import contextlib
import os
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx2

from benchmarks.faults.audit import Audit
from benchmarks.faults.rig import FAULTS, HOSTS, OPEN_FILES, Rig

FAULT_EVERY_S = 3.5
HEAL_WITHIN_S = 900


def draw_job(chance: random.Random) -> dict[str, Any]:
    """Of 0 to 40 s. One in twenty fails by itself, one in twenty takes two nodes, and some fail once."""
    lines = chance.choices([0, 2, 8, 24, 80], [30, 30, 25, 10, 5])[0]
    code = 3 if chance.random() < 0.05 else 0
    resources = chance.choice([{}, {"gpus": 1}, {"vram": "10GiB"}, {"vram": "10GiB"}])
    retries = 0 if code else chance.choice([0, 50])
    files, fails_once = (
        chance.choices([2, 2 * OPEN_FILES], [98, 2])[0],
        int(retries > 0 and chance.random() < 0.2),
    )
    words = [Path(__file__).with_name("job.sh"), lines, chance.choice([1, 80, 5000]), files, fails_once, code]
    return {
        "command": ["sh", *map(str, words)],
        "resources": resources | ({"nodes": 2} if chance.random() < 0.05 and not code else {}),
        "retries": retries,
        "resume_workdir": chance.random() < 0.5,
        "grace": 2,
    }


def submit_all(rig: Rig, count: int, over_s: float, chance: random.Random) -> dict[int, dict[str, Any]]:
    """Each is sent, under one idempotency key, until it is acknowledged."""
    sent, began_s = {}, time.monotonic()
    for number in range(count):
        time.sleep(max(0, began_s + over_s * number / count - time.monotonic()))
        job, key = draw_job(chance), {"Idempotency-Key": str(number)}
        while True:
            with contextlib.suppress(httpx2.TransportError):
                response = rig.lab.http.post("/jobs", json=job, headers=key)
                if response.status_code < 500:
                    break
            time.sleep(0.3)
        sent[response.raise_for_status().json()["id"]] = job
    return sent


def inflict_all(rig: Rig, count: int, chance: random.Random) -> Counter[str]:
    """Every kind comes once, in a shuffled order, before any comes again."""

    def inflict(kind: str, victim: str, length_s: int, dice: random.Random) -> None:
        with FAULTS[kind][0](rig, victim, dice):
            time.sleep(length_s)

    kinds = [kind for _ in range(count) for kind in chance.sample(list(FAULTS), len(FAULTS))][:count]
    latest: dict[tuple[str, str], Future[None]] = {}
    with ThreadPoolExecutor(32) as pool:
        for kind in kinds:
            _, victims, part, lengths = FAULTS[kind]
            length_s, dice = chance.choice(lengths), random.Random(chance.random())
            time.sleep(dice.uniform(0, 2 * FAULT_EVERY_S))
            while True:
                rig.restart_what_has_ended()
                if free := [one for one in victims if (one, part) not in latest or latest[one, part].done()]:
                    break
                time.sleep(0.2)
            victim = dice.choice(free)
            if before := latest.get((victim, part)):
                before.result()
            print(f"{time.strftime('%T')} {kind}: {victim}, {length_s} s", file=sys.stderr)
            latest[victim, part] = pool.submit(inflict, kind, victim, length_s, dice)
    for fault in latest.values():
        fault.result()
    return Counter(kinds)


def wait_until_healed(rig: Rig, sending: Future[Any]) -> int:
    """Until no job and no launch is left. Returns how often an admin had to lift a node's quarantine."""
    lifted, deadline_s = 0, time.monotonic() + HEAL_WITHIN_S
    while time.monotonic() < deadline_s:
        time.sleep(1)
        rig.restart_what_has_ended()
        with contextlib.suppress(httpx2.TransportError, AssertionError):
            for node in rig.lab.get("/nodes")["items"]:
                if node["state"] == "unhealthy":
                    rig.lab.post(f"/nodes/{node['name']}/uncordon")
                    lifted += 1
            if sending.done() and not (
                any(rig.lab.get("/jobs", state=state, limit=1)["items"] for state in ("queued", "running"))
                or any(any((rig.folder / name / "launches").iterdir()) for name in HOSTS)
            ):
                return lifted
    rig.crashes.append(f"the fleet had not healed after {HEAL_WITHIN_S} s")
    return lifted


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--jobs", type=int, default=1000)
    parser.add_argument("--faults", type=int, default=110)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="For the logs, and a backup.")
    options = parser.parse_args()
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as exits:
        rig, began_s = Rig(Path(folder), exits), time.monotonic()
        over_s, chance = options.faults * FAULT_EVERY_S, random.Random(f"jobs {options.seed}")
        sending = ThreadPoolExecutor().submit(submit_all, rig, options.jobs, over_s, chance)
        faults = inflict_all(rig, options.faults, random.Random(f"faults {options.seed}"))
        storm_s = time.monotonic() - began_s
        lifted = wait_until_healed(rig, sending)
        print(f"{storm_s:.0f} s of faults; all was over {time.monotonic() - began_s - storm_s:.0f} s later.")
        audit = Audit(rig, sending.result())
        findings = list(audit.findings())
        counts = {"jobs": options.jobs, **faults, **audit.counts, "quarantines lifted": lifted}
        print(*(f"{count:12,} {what}" for what, count in counts.items()), sep="\n")
        if options.keep:
            shutil.copytree(folder, options.keep, ignore=shutil.ignore_patterns(*HOSTS, "server"))
            rig.lab.cli("backup", options.keep / "backup.zip", "--home", rig.lab.home, env=rig.lab.server.env)
    sys.exit("\n".join(findings) or print("Every promise held."))


if __name__ == "__main__":
    main()
