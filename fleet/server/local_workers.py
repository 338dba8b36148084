"""The workers that `gpufleet up` runs beside the server."""

import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any

from fleet.accounts.models import User
from fleet.inventory import enrolment
from fleet.inventory.models import Node
from fleet.lifecycle import node_actions
from gpufleet.connection import Connection

RESTART_AFTER_S = 1.0


class LocalWorkers:
    def __init__(self, server: Connection, admin: User) -> None:
        self._server = server
        self._admin = admin
        self._stopping = False
        # Each worker reads this pipe, and so learns when this process is gone, even by SIGKILL.
        self._their_end, self._our_end = os.pipe()
        self._threads: list[threading.Thread] = []

    def add(self, home: Path, name: str, **settings: Any) -> None:
        options: dict[str, Any] = {
            "home": str(home),
            "server": self._server.url,
            "ca_cert": self._server.ca_cert,
            "parent_pipe": self._their_end,
            "quiet": True,
            "settings": settings,
        }
        if not (home / "credential.json").exists():
            # With a row from the start, a job sent before the first report is queued and not refused.
            node = Node.objects.filter(name__iexact=name).first() or Node.objects.create(name=name)
            if node.credential_digest and not (home / "credential.offered.json").exists():
                node_actions.revoke(node, self._admin)
            options["token"] = enrolment.issue_join_token(self._admin, life_s=600).token
            settings["name"] = name
        self._threads.append(threading.Thread(target=self._keep_running, args=[name, options], daemon=True))

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        self._stopping = True
        os.close(self._our_end)
        for thread in self._threads:
            thread.join(2)

    def _keep_running(self, name: str, options: dict[str, Any]) -> None:
        env = {
            key: value for key, value in os.environ.items() if not key.startswith(("GPUFLEET_", "DJANGO_"))
        }
        while not self._stopping:
            status = subprocess.call(
                [sys.executable, "-P", "-m", "worker"],
                env={**env, "GPUFLEET_OPTIONS": json.dumps(options)},
                stdin=subprocess.DEVNULL,
                pass_fds=[self._their_end],
                process_group=0,
            )
            if status > 0:
                print(f"The worker {name} has stopped; the server carries on without it.", file=sys.stderr)
                return
            time.sleep(0 if self._stopping else RESTART_AFTER_S)
