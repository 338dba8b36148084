"""How long the demo takes to its adapter, from the moment that the server is up.

python -m benchmarks.demo

The model is downloaded afresh, into a cache of its own.
"""

import tempfile
import time
from pathlib import Path

from tests.support.browser import chromium, log_in
from tests.support.lab import Lab
from tests.support.waiting import until


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        chromium() as browser,
        Lab(Path(folder), "--demo", worker=True, env={"HF_HOME": f"{folder}/models"}) as lab,
    ):
        began_s = time.monotonic()
        page = log_in(browser, lab)
        page.get_by_role("link", name="first-adapter").click()
        until(lambda: time.sleep(1) or lab.job(1)["ended_at"], timeout_s=900)
        adapter = lab.get("/adapters/1")
        print(
            f"The adapter was ready after {time.monotonic() - began_s:.0f} s, with its page open. "
            f"Its loss went from {adapter['first_loss']:.2f} to {adapter['last_loss']:.2f}."
        )


if __name__ == "__main__":
    main()
