"""The API and another host's jobs, quiet and beside stalled downloads and dead uploads.

python -m benchmarks.stalls [--downloads 500] [--uploads 50]

It runs under `gpufleet up`, then under `gpufleet server`. The stalled clients are opened just before the
second measurement, and are counted after it.
"""

import argparse
import contextlib
import tempfile
import time
from pathlib import Path

import numpy
import psutil

from gpufleet.files import raise_open_file_limit
from tests.support import services, stalls
from tests.support.lab import Lab

JOB = "head -c 5000000 /dev/urandom > $GPUFLEET_OUTPUT_DIR/model; echo done > note"


def measure(lab: Lab) -> dict[str, float]:
    calls_s, jobs_s = [], []
    for _ in range(12):
        began_s = time.monotonic()
        assert lab.ended(lab.submit(JOB, resources={"node": "cedar"}))["state"] == "succeeded"
        jobs_s.append(time.monotonic() - began_s)
        for path in ("/jobs/1", "/jobs?limit=10", "/nodes", "/jobs/1/logs", "/jobs/1/artifacts") * 8:
            began_s = time.monotonic()
            lab.http.get(path).raise_for_status()
            calls_s.append(time.monotonic() - began_s)
    server = psutil.Process(lab.server.popen.pid)
    return {
        "API p95, ms": 1000 * float(numpy.percentile(calls_s, 95)),
        "a job with 5 MB of output, median ms": 1000 * float(numpy.median(jobs_s)),
        "the server's PSS, MiB": sum(one.memory_full_info().pss for one in (server, *server.children()))
        / 2**20,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--downloads", type=int, default=500)
    parser.add_argument("--uploads", type=int, default=50)
    options = parser.parse_args()
    raise_open_file_limit()
    for command in ("up", "server"):
        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as exits:
            lab = exits.enter_context(services.lab_under(command, Path(folder)))
            for name in ("birch", "cedar"):
                lab.add_worker(name)
            lab.run("head -c 100000000 /dev/zero > large", resources={"node": "birch"})
            measure(lab)
            quiet, path = measure(lab), "/jobs/1/artifacts/workdir/large"
            clients = exits.enter_context(stalls.stalled_downloads(lab, path, options.downloads))
            clients += exits.enter_context(stalls.dead_uploads(lab, options.uploads))
            stalled, ports = measure(lab), {client.getsockname()[1] for client in clients}
            still = [
                one
                for one in psutil.net_connections()
                if one.raddr
                and one.raddr.port in ports
                and one.pid
                and lab.url.endswith(f":{one.laddr.port}")
            ]
            print(f"gpufleet {command}, with {len(still)} clients still stalled at the end:")
            for what, figure in quiet.items():
                print(
                    f"{what}: {figure:.1f} quiet, {stalled[what]:.1f} stalled: {stalled[what] / figure:.2f}x"
                )


if __name__ == "__main__":
    main()
