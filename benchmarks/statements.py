"""How many SQL statements a trivial job costs the whole server, as PostgreSQL logs them.

python -m benchmarks.statements

Jobs are sent one at a time to an idle fleet, and then all at once. What the server runs in as much idle
time is taken off. BEGIN and COMMIT are counted apart.
"""

import re
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.support import services
from tests.support.lab import Lab
from tests.support.waiting import until


def counted(log, work):
    """Return the statements that were run during `work`, by their first words, and the seconds it took."""
    start, began_s = log.stat().st_size, time.monotonic()
    work()
    found = re.findall(r"LOG:  (?:statement|execute [^:]*): (.*)", log.read_bytes()[start:].decode())
    return Counter(
        re.sub(r"(?<=SELECT) .*?(?= FROM)", "", one)[:60] for one in found
    ), time.monotonic() - began_s


def main(folder):
    folder.chmod(0o777)
    logging = ("log_statement=all", "logging_collector=on", f"log_directory={folder}", "log_filename=log")
    with (
        services.postgresql(*(word for one in logging for word in ("-c", one))) as database,
        services.redis() as broker,
        Lab(
            folder / "lab",
            command="server",
            env={"GPUFLEET_DATABASE_URL": database.url, "GPUFLEET_REDIS_URL": broker.url},
        ) as lab,
    ):
        lab.add_worker("birch", "--cpus", 8)

        def run(count, pause_s):
            stamps = Path(tempfile.mkstemp(dir=folder)[1])
            for _ in range(count):
                lab.submit(["sh", "-c", f"echo >> {stamps}"])
                time.sleep(pause_s)
            until(lambda: stamps.stat().st_size == count, "the jobs", 300)
            time.sleep(1)

        run(5, 0)
        idle, idle_s = counted(folder / "log", lambda: time.sleep(6))
        for name, count, pause_s in (("One at a time", 20, 0.4), ("200 at once", 200, 0)):
            found, seconds = counted(folder / "log", lambda count=count, pause_s=pause_s: run(count, pause_s))
            each = {text: (times - idle[text] * seconds / idle_s) / count for text, times in found.items()}
            framing = each.pop("BEGIN", 0) + each.pop("COMMIT", 0)
            print(f"{name}: {sum(each.values()):.0f} statements a job, and {framing:.0f} of BEGIN and COMMIT")
            for text in sorted(each, key=lambda text: -each[text])[:45]:
                print(f"  {each[text]:5.1f}  {text}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
