"""A web hook on loopback, for Apprise's json:// to post to."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer


class _Hook(BaseHTTPRequestHandler):
    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.server.status == 200:
            self.server.messages.append({**message, "path": self.path})
        self.send_response(self.server.status)
        self.end_headers()

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def inbox():
    with HTTPServer(("127.0.0.1", 0), _Hook) as server:
        server.messages, server.status, server.url = [], 200, f"json://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()
