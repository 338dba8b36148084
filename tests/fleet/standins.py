"""A person and a worker, each talking to the server through its real routes."""

import hashlib
import json
import secrets

from django.test import Client

from fleet.accounts import tokens
from fleet.planning import forecasts
from fleet.planning.planner import Planner
from gpufleet import trainer_versions, wire


def plan():
    Planner().run_once()
    forecasts.refresh()


def card(index=0, total_mb=24564, used_mb=0, name="NVIDIA GeForce RTX 4090", **fields):
    return {"index": index, "type": name, "vram_total_mb": total_mb, "vram_used_mb": used_mb, **fields}


class Api:
    def __init__(self, user):
        self.user = user
        self.client = Client(headers={"Authorization": f"Bearer {tokens.issue_token(user, 'test')}"})
        self.browser = Client()
        self.browser.force_login(user)

    def get(self, path, **params):
        return self.client.get(f"/api/v1{path}", params)

    def post(self, path, body=None, **options):
        return self.client.post(f"/api/v1{path}", body or {}, "application/json", **options)

    def send(self, method, path, body=None):
        return self.client.generic(method, f"/api/v1{path}", json.dumps(body or {}), "application/json")

    def put(self, path, **body):
        response = self.send("PUT", path, body)
        assert response.status_code == 200, response.json()
        return response.json()

    def submit(self, command="true", **job):
        response = self.post("/jobs", {"command": command, **job})
        assert response.status_code == 201, response.json()
        plan()
        return response.json()["id"]

    def upload(self, data):
        return self.client.post("/api/v1/uploads", data, "application/octet-stream").json()["ref"]

    def job(self, job_id):
        return self.get(f"/jobs/{job_id}").json()

    def node(self, name):
        return self.get(f"/nodes/{name}").json()

    def events(self, job_id):
        return [event["text"] for event in self.get(f"/jobs/{job_id}/events").json()["items"]]

    def page(self, path):
        response = self.browser.get(path)
        assert response.status_code == 200
        return response.content.decode()


class Host:
    """It starts whatever it is given, and ends it when the test says."""

    def __init__(self, admin, name, cards, isolates=True, **reading):
        self.name, self.cards, self.reading = name, list(cards), reading
        self.facts = {"hostname": name, "address": "10.0.0.7", "version": "0", "enforcement": "watching"}
        self.facts |= {"isolates_everyone": isolates, "trainer_version": trainer_versions.CURRENT}
        self.facts |= dict.fromkeys(("keeps_workdir", "opens_tunnels", "has_jupyter", "runs_tests"), True)
        self.orders, self.launches, self.wanted = {}, {}, {}
        self.credential, self.machine = secrets.token_hex(24), f"machine of {name}"
        self.enrol(admin.post("/join-tokens").json()["token"])
        self.sync()

    def call(self, path, body, token=None, method="post", content_type="application/json"):
        headers = {"Authorization": f"Bearer {token or self.credential}", wire.MACHINE_HEADER: self.machine}
        sent = (body, content_type) if method != "get" else ()
        return getattr(Client(headers=headers), method)(f"/api/v1/worker{path}", *sent)

    def enrol(self, token):
        body = {"protocol": wire.PROTOCOL, "name": self.name, "credential": self.credential}
        response = self.call("/enrol", body, token)
        assert response.status_code == 200, response.json()

    def send(self, *reports, **more):
        cards = [{"uuid": f"GPU-{self.name}-{one['index']}", **one} for one in self.cards]
        reading = {"cpus": 8, "ram_total_mb": 65536, "ram_available_mb": 60000, "cards": cards} | self.reading
        message = wire.Sync(
            protocol=wire.PROTOCOL, facts=self.facts, reading=reading, launches=reports, **more
        )
        return self.call("/sync", message.model_dump_json())

    def sync(self, *reports):
        response = self.send(*reports)
        assert response.status_code == 200, response.json()
        self.wanted = {wanted["id"]: wanted for wanted in response.json()["launches"]}

    def start(self):
        """Claim and start all that the server wants. Returns the ids of the new jobs."""
        self.sync()
        started = []
        for launch in [launch for launch in self.wanted if launch not in self.launches.values()]:
            order = self.call(f"/launches/{launch}/claim", {"nonce": "one folder"}).json()
            key = f"base launch {launch}" if order["riders"] else order["job_id"]
            self.orders[key], self.launches[key] = order, launch
            self.report(key)
            started += [] if order["riders"] else [key]
        return started

    def report(self, job_id, state="running", log=b"", metrics=b"", offset=0, launch=None, **fields):
        streams = {
            "log": {"offset": offset, "data": log, "size": fields.pop("size", offset + len(log))},
            "metrics": {"offset": 0, "data": metrics, "size": len(metrics)},
        }
        fields = {"age_s": 0, **streams, **fields}
        self.sync(wire.LaunchReport(id=launch or self.launches[job_id], state=state, **fields))

    def end(self, job_id, reason="completed", code=None, took_s=60, detail="", **fields):
        code = int(reason != "completed") if code is None else code
        ending = {"reason": reason, "exit_code": code, "duration_s": took_s, "detail": detail}
        self.report(job_id, "ended", ending=ending, **fields)
        plan()

    def put(self, job_id, path, data, area="output"):
        whole = f"sha256={hashlib.sha256(data).hexdigest()}&size={len(data)}"
        url = f"/launches/{self.launches[job_id]}/files/{area}/{path}?{whole}"
        assert self.call(url, data, method="put", content_type="application/octet-stream").status_code == 200

    def checkpoint(self, job_id, files, seal=True):
        draft = f"draft-{secrets.token_hex(6)}"
        for path, data in files.items():
            self.put(job_id, path, data, draft)
        if seal:
            assert self.call(f"/launches/{self.launches[job_id]}/checkpoints/{draft}", {}).status_code == 200

    def files_for(self, job_id):
        """All that its order says to fetch."""
        url = f"/launches/{self.launches[job_id]}/blobs"
        found = self.orders[job_id]["files"]
        return {
            file["path"]: b"".join(self.call(f"{url}/{file['sha256']}", None, method="get")) for file in found
        }

    def answer(self, **answer):
        """Answer every open question about memory alike. Returns the questions."""
        plan()
        estimate_requests = self.send().json()["inquiries"]
        self.send(
            answers=dict.fromkeys((estimate_request["id"] for estimate_request in estimate_requests), answer)
        )
        plan()
        return [estimate_request["question"] for estimate_request in estimate_requests]

    def told_to_stop(self, job_id):
        self.sync()
        return self.wanted[self.launches[job_id]]["stop"]
