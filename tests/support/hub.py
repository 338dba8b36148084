"""A stand-in for the Hugging Face Hub on loopback, with the routes that an upload uses."""

import base64
import contextlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import yaml

USER, TOKEN = "ada", "hf_test_token"


@dataclass
class Repo:
    private: bool
    files: dict = field(default_factory=dict)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        is_known = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        status, answer = self._route(body) if is_known else (401, {"error": "Invalid username or password."})
        data = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST

    def log_message(self, *_):
        pass

    def _route(self, body):
        if self.path == "/api/repos/create":
            return self._create(json.loads(body))
        if self.path == "/api/validate-yaml":
            base = yaml.safe_load(json.loads(body)["content"].split("---\n")[1]).get("base_model", "a/b")
            if re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", base):
                return 200, {}
            return 400, {"errors": [{"message": f'"base_model" with value "{base}" is not valid.'}]}
        found = re.match(r"/api/models/([^/]+/[^/?]+)/?(\w*)", self.path)
        if not (found and (repo := self.server.repos.get(found[1]))):
            return 404, {"error": "Repository not found"}
        if found[2] == "preupload":
            files = json.loads(body)["files"]
            return 200, {"files": [{**one, "uploadMode": "regular", "shouldIgnore": False} for one in files]}
        if found[2] == "commit":
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    repo.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "deletedFile":
                    del repo.files[line["value"]["path"]]
            return 200, {
                "commitUrl": f"{self.server.url}/{found[1]}/commit/{'0' * 40}",
                "commitOid": "0" * 40,
            }
        siblings = [{"rfilename": name} for name in repo.files]
        return 200, {"id": found[1], "private": repo.private, "siblings": siblings}

    def _create(self, asked):
        if asked["organization"] not in (None, USER):
            return 403, {"error": "You don't have the rights to create a model under this namespace"}
        name = f"{USER}/{asked['name']}"
        status = 409 if name in self.server.repos else 200
        self.server.repos.setdefault(name, Repo(asked.get("private") or asked.get("visibility") == "private"))
        return status, {"url": f"{self.server.url}/{name}"}


@contextlib.contextmanager
def mock_hub():
    """Yield the server. Its `url` goes into HF_ENDPOINT, and its `repos` hold what was uploaded."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.url, server.repos = f"http://127.0.0.1:{server.server_port}", {}
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
