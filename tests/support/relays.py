"""A TCP relay on loopback, which can cut its connections or listen in another network namespace."""

import contextlib
import select
import socket
import socketserver
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.support import netns


@contextlib.contextmanager
def relay_to(url, cut_after=float("inf"), namespace=None, hold_after=float("inf")):
    """Gives the relay. Its `url` stands for `url`; `passed` counts the bytes, and `cuts` the cuts.

    A connection that has passed `hold_after` bytes sets `is_holding`, and waits for `go_on`.
    """

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            port = int(url.rpartition(":")[2])
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)) as server:
                other, left, passed = {self.request: server, server: self.request}, cut_after, 0
                while left > 0:
                    ready = select.select(list(other), [], [])[0][0]
                    if not (data := ready.recv(65536)):
                        return
                    other[ready].sendall(data)
                    left, relay.passed = left - len(data), relay.passed + len(data)
                    if (passed := passed + len(data)) > hold_after:
                        relay.is_holding.set()
                        relay.go_on.wait()
                relay.cuts += 1

    def listen():
        if namespace:
            netns.enter(namespace)
        return socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay)

    with ThreadPoolExecutor(1) as own_thread:
        relay = own_thread.submit(listen).result()
    relay.daemon_threads, relay.passed, relay.cuts = True, 0, 0
    relay.is_holding, relay.go_on = threading.Event(), threading.Event()
    relay.url = f"http://127.0.0.1:{relay.server_address[1]}"
    threading.Thread(target=relay.serve_forever, daemon=True).start()
    with relay:
        yield relay
        relay.shutdown()
