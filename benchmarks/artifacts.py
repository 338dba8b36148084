"""Many small output files, and a large one, from a job's exit until it has succeeded.

python -m benchmarks.artifacts [--files 50000] [--gib 5] [--command up]

Each job writes down its files' hashes outside gpufleet. Every stored file is read back and held against them.
"""

import argparse
import contextlib
import hashlib
import io
import json
import sys
import tempfile
import time
import zipfile
from pathlib import Path

import psutil

from tests.support import services
from tests.support.lab import ENDED, Lab

WRITER = """
import hashlib, json, os, sys, time
count, size, hashes = int(sys.argv[1]), int(sys.argv[2]), {}
for number in range(count):
    name, digest = f"{number // 1000}/{number}.bin", hashlib.sha256()
    path = os.path.join(os.environ["GPUFLEET_OUTPUT_DIR"], name)
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "wb") as file:
        while block := os.urandom(min(2**20, size - file.tell())):
            digest.update(block), file.write(block)
    hashes[name] = digest.hexdigest()
json.dump({"hashes": hashes, "ended_s": time.monotonic()}, open(sys.argv[3], "w"))
"""


def resident_mb(pid: int, with_children: bool) -> float:
    process = psutil.Process(pid)
    family = [process, *(process.children() if with_children else ())]
    return float(sum(one.memory_full_info().pss for one in family) / 2**20)


def deliver(lab: Lab, count: int, size: int) -> None:
    truth = lab.folder / f"truth-{count}.json"
    job = lab.submit([sys.executable, "-c", WRITER, str(count), str(size), str(truth)])
    server_mb, worker_mb = [], []
    while lab.job(job)["state"] not in ENDED:
        server_mb.append(resident_mb(lab.server.popen.pid, with_children=True))
        worker_mb.append(resident_mb(lab.workers["birch"].popen.pid, with_children=False))
        time.sleep(0.2)
    written = json.loads(truth.read_text())
    took_s = time.monotonic() - written["ended_s"]
    assert lab.job(job)["state"] == "succeeded" and stored_hashes(lab, job, count) == written["hashes"]
    print(
        f"{count:,} x {size:,} B: {took_s:.1f} s ({1000 * took_s / count:.2f} ms a file); MiB of PSS "
        f"at the start and the peak: server {server_mb[0]:.0f}, {max(server_mb):.0f}; "
        f"worker {worker_mb[0]:.0f}, {max(worker_mb):.0f}",
        flush=True,
    )


def stored_hashes(lab: Lab, job: int, count: int) -> dict[str, str]:
    if count > 1:
        zipped = zipfile.ZipFile(io.BytesIO(lab.http.get(f"/jobs/{job}/artifacts.zip").content))
        return {name: hashlib.sha256(zipped.read(name)).hexdigest() for name in zipped.namelist()}
    digest = hashlib.sha256()
    with lab.http.stream("GET", f"/jobs/{job}/artifacts/0/0.bin") as response:
        for block in response.iter_bytes():
            digest.update(block)
    return {"0/0.bin": digest.hexdigest()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--files", type=int, default=50_000)
    parser.add_argument("--gib", type=float, default=5)
    parser.add_argument("--command", choices=["up", "server"], default="up")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as exits:
        env = exits.enter_context(services.stack()).env if options.command == "server" else {}
        lab = exits.enter_context(Lab(Path(folder), env=env, command=options.command))
        lab.add_worker("birch")
        deliver(lab, 1, int(options.gib * 2**30))
        for count in (options.files // 10, options.files):
            deliver(lab, count, 1000)


if __name__ == "__main__":
    main()
