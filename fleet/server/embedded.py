"""`gpufleet up`: all of the server in one process, and a worker for this machine."""

import importlib.util
import re
import socket
import threading

from django.conf import settings

from fleet.server import background, demo, http_server
from fleet.server.local_workers import LocalWorkers
from fleet.server.startup import Options, open_up
from gpufleet.errors import UserError


def up(options: Options, with_worker: bool, with_demo: bool) -> None:
    if (with_worker or with_demo) and not importlib.util.find_spec("pynvml"):
        raise UserError(
            'The worker is not installed. Run pip install ".[all]" in a clone, or give --no-worker.'
        )
    opened = open_up(options)
    workers = LocalWorkers(opened.client, opened.admin)
    if with_worker:
        name = re.sub(r"[^A-Za-z0-9_-]", "", socket.gethostname().split(".")[0])[:63]
        workers.add(settings.HOME / "worker", name or "local")
    if with_demo:
        demo.add_nodes(workers)
    greeting = opened.greeting(with_link=True)

    def on_ready() -> None:
        background.start_for_the_fleet()
        print(greeting, flush=True)
        workers.start()
        if with_demo:
            threading.Thread(target=demo.run, args=[opened.admin, settings.PUBLIC_URL], daemon=True).start()

    def on_stop() -> None:
        workers.stop()
        print("Stopped. Running jobs go on, and are picked up at the next start.")

    http_server.serve(opened.listeners, on_ready, options.tls_cert, options.tls_key, on_stop)
