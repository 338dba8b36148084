"""Hosts with no worker behind them, which report to a real server. Hundreds of them cost no process."""

from gpufleet import wire
from tests.fleet.standins import Host
from tests.support.waiting import until

# For the server, as such a host reports only when the test says.
NEVER_OFFLINE = {"GPUFLEET_OFFLINE_AFTER": "1h"}


class Reporter(Host):
    def __init__(self, lab, name, cards=(), **more):
        self.http = lab.http
        super().__init__(self, name, cards, **more)

    def post(self, path):
        return self.http.post(path, json={})

    def call(self, path, body, token=None, method="post", content_type="application/json"):
        headers = {"Authorization": f"Bearer {token or self.credential}", wire.MACHINE_HEADER: self.machine}
        sent = {"json": body} if isinstance(body, dict) else {"content": body}
        return self.http.request(
            method, f"/worker{path}", headers=headers | {"Content-Type": content_type}, **sent
        )

    def run(self, job_id):
        until(lambda: self.start() is None or job_id in self.launches, f"job {job_id} to reach {self.name}")

    def finish(self, job_id, **fields):
        self.report(
            job_id, "ended", ending={"reason": "completed", "exit_code": 0, "duration_s": 60}, **fields
        )
