"""The real planner, life cycle and worker, through seeded faults in virtual time.

python -m tests.simulation --seeds 10000 [--first 0] [--processes 2]
python -m tests.simulation --first SEED --story
"""

import argparse
import atexit
import contextlib
import multiprocessing
import os
import shutil
import sqlite3
import sys
import tempfile
import time
import traceback
from collections import Counter


def set_up(bug):
    import django
    from django.conf import settings
    from django.db import connection

    from tests.support import databases

    home = tempfile.mkdtemp(prefix="gpufleet-simulation-", dir=os.environ["SIMULATION_FOLDER"])
    timing = {"GPUFLEET_SYNC_INTERVAL": "5s", "GPUFLEET_OFFLINE_AFTER": "15s", "GPUFLEET_LEASE": "20s"}
    for name in [name for name in os.environ if name.startswith("GPUFLEET_")]:
        del os.environ[name]
    os.environ |= {"GPUFLEET_HOME": home, "DJANGO_SETTINGS_MODULE": "fleet.settings", **timing}
    settings.DATABASES["default"]["NAME"] = ":memory:"
    django.setup()
    connection.ensure_connection()
    with contextlib.closing(sqlite3.connect(databases.empty_sqlite())) as empty:
        empty.backup(connection.connection)
    from tests.simulation import sabotage, seams

    if bug:
        setattr(*sabotage.BUGS[bug])
    seams.replace()


def play(seed):
    from tests.simulation.scenario import Scenario

    scenario, failure = Scenario(seed), ""
    try:
        scenario.play()
    except Exception:
        failure = traceback.format_exc(limit=-4)
    counts = scenario.weather.counts + Counter(jobs=len(scenario.acknowledged), runs=len(scenario.lives))
    return seed, counts, scenario.world.story, failure


def play_share(seeds, bug, results):
    set_up(bug)
    for seed in seeds:
        results.put(play(seed))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--story", action="store_true", help="Print what happened.")
    parser.add_argument("--plant", metavar="BUG", help="One of sabotage.py's.")
    options = parser.parse_args()
    folder = tempfile.mkdtemp(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None)
    os.environ["SIMULATION_FOLDER"] = folder
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    seeds, total, began_s = range(options.first, options.first + options.seeds), Counter(), time.monotonic()
    results, step = multiprocessing.SimpleQueue(), options.processes
    for share in range(step):
        arguments = seeds[share::step], options.plant, results
        multiprocessing.Process(target=play_share, args=arguments, daemon=True).start()
    for _ in seeds:
        seed, counts, story, failure = results.get()
        total += counts
        if options.story:
            print(*story, sep="\n")
        if failure:
            sys.exit(
                f"{failure}Seed {seed} fails. To see how: python -m tests.simulation --first {seed} --story"
            )
    print(f"{len(seeds):,} seeds pass, in {time.monotonic() - began_s:.0f} s.", file=sys.stderr)
    print(*(f"{count:9,} {what}" for what, count in sorted(total.items())), sep="\n")


if __name__ == "__main__":
    main()
