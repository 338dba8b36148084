"""How quick and how light gpufleet is: `--help`, an idle worker, and a card's memory on a page.

python -m benchmarks.responsiveness

The worker reads eight cards through the real pynvml binding, from the tests' stand-in for the driver.
"""

import random
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

from tests.support.browser import chromium, log_in
from tests.support.lab import GPUFLEET, Lab, Process
from tests.support.nvml import FakeDriver, card

CARDS = 8
IDLE_S = 60
CHANGES = 30


def help_time() -> None:
    times = []
    for _ in range(20):
        began_s = time.perf_counter()
        subprocess.run([GPUFLEET, "--help"], check=True, capture_output=True)
        times.append(time.perf_counter() - began_s)
    print(f"gpufleet --help: median {statistics.median(times):.2f} s, slowest {max(times):.2f} s")


def idle_cost(worker: Process) -> None:
    main = psutil.Process(worker.popen.pid)

    def cpu_s() -> float:
        return sum(sum(process.cpu_times()[:4]) for process in [main, *main.children(recursive=True)])

    time.sleep(5)
    before_s = cpu_s()
    time.sleep(IDLE_S)
    share = (cpu_s() - before_s) / IDLE_S
    memory = [process.memory_full_info() for process in [main, *main.children(recursive=True)]]
    rss_mb, pss_mb = (sum(getattr(one, kind) for one in memory) / 2**20 for kind in ("rss", "pss"))
    print(
        f"Idle worker, {len(memory)} processes: {rss_mb:.0f} MiB RSS, {pss_mb:.0f} MiB PSS, "
        f"{share:.2%} of a core"
    )


def memory_to_page(lab: Lab, driver: FakeDriver) -> None:
    delays, chance = [], random.Random(0)
    with chromium() as browser:
        page = log_in(browser, lab)
        for used_gb in range(1, CHANGES + 1):
            time.sleep(chance.random())
            driver.show(card(total_mb=81920, used_mb=used_gb * 1024), *[card()] * (CARDS - 1))
            began_s = time.perf_counter()
            shown = "text => document.querySelector('.card .figures').textContent.trim().startsWith(text)"
            while not page.evaluate(shown, f"{used_gb} GiB used"):
                time.sleep(0.02)
            delays.append(time.perf_counter() - began_s)
    print(
        f"A card's memory to the page: median {statistics.median(delays):.2f} s, slowest {max(delays):.2f} s"
    )


def main() -> None:
    help_time()
    with tempfile.TemporaryDirectory() as folder, Lab(Path(folder)) as lab:
        driver = FakeDriver(Path(folder, "driver"))
        driver.show(*[card()] * CARDS)
        idle_cost(lab.add_worker("birch", env=driver.env))
        memory_to_page(lab, driver)


if __name__ == "__main__":
    main()
