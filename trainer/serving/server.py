"""The HTTP side: the key, the two routes, and server-sent events."""

import contextlib
import hmac
import json
import re
import select
import socket
import traceback
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from gpufleet.service_spec import ADAPTER_HEADER
from gpufleet.units import MIB

from . import responses
from .errors import RequestError, server_failure
from .parameters import ChatParameters, TextParameters, read_parameters
from .service import Service

MAX_BODY_BYTES = 8 * MIB
ROUTES: dict[str, type[ChatParameters] | type[TextParameters]] = {
    "/v1/chat/completions": ChatParameters,
    "/v1/completions": TextParameters,
}


class Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, port: int, key: str, service: Service) -> None:
        self.authorization, self.service = f"Bearer {key}".encode(), service
        super().__init__(("127.0.0.1", port), _Handler)


class _Handler(BaseHTTPRequestHandler):
    server: Server
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    timeout = 120
    """Seconds after which a connection that neither sends nor reads is closed."""

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError, TimeoutError):
            super().handle()

    def do_POST(self) -> None:
        self._is_streaming = self._has_read_body = False
        try:
            self._answer()
        except (ConnectionError, TimeoutError):
            self.close_connection = True
        except RequestError as error:
            self._refuse(error)
        except Exception as error:
            traceback.print_exc()
            self._refuse(server_failure(error))

    do_GET = do_PUT = do_PATCH = do_DELETE = do_POST

    def log_message(self, format: str, *args: Any) -> None:
        """Log nothing, or requests would bury the job's own lines."""

    def _answer(self) -> None:
        given = self.headers.get("Authorization", "").encode(errors="replace")
        if not hmac.compare_digest(given, self.server.authorization):
            message = "The key is missing or wrong. Send requests through the gpufleet server."
            raise RequestError(message, code="invalid_api_key", status=401)
        kind = ROUTES.get(self.path.partition("?")[0])
        if not kind or self.command != "POST":
            raise RequestError(f"No such route. POST to {' or '.join(ROUTES)}.", status=404)
        body = self._body()
        asked: Any = read_parameters(body, kind)
        with self.server.service.answering(asked, self._number(ADAPTER_HEADER)) as answer:
            pieces = answer.pieces(self._has_left)
            if asked.stream:
                self._stream(responses.chunks(asked, answer, pieces))
            else:
                self._send(200, responses.whole(asked, answer, pieces))

    def _number(self, header: str) -> int | None:
        text = self.headers.get(header)
        if text is not None and not re.fullmatch("[0-9]{1,18}", text):
            raise RequestError(f"The header {header} must be a whole number.")
        return None if text is None else int(text)

    def _body(self) -> bytes:
        size = self._number("Content-Length")
        if size is None or "Transfer-Encoding" in self.headers:
            raise RequestError("The body's size is not given. Send it with Content-Length.", status=411)
        if size > MAX_BODY_BYTES:
            message = f"The body has {size} bytes, and the most is {MAX_BODY_BYTES}. Shorten the prompt."
            raise RequestError(message, code="request_too_large", status=413)
        self._has_read_body = True
        return self.rfile.read(size)

    def _has_left(self) -> bool:
        watch = select.poll()
        watch.register(self.connection, select.POLLIN)
        return bool(watch.poll(0)) and not self.connection.recv(1, socket.MSG_PEEK)

    def _refuse(self, error: RequestError) -> None:
        if self._is_streaming:
            self._event(json.dumps(error.body()), is_last=True)
            return
        self._send(error.status, error.body())
        if not self._has_read_body:
            # Closing with unread data resets the connection, and the client might never see the refusal.
            self.connection.shutdown(socket.SHUT_WR)
            self.connection.settimeout(5)
            for _ in range(64):
                if not self.rfile.read(MIB):
                    break

    def _send(self, status: int, body: responses.Json) -> None:
        data = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        if status == 429:
            self.send_header("Retry-After", "1")
        if not self._has_read_body:
            self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(data)

    def _stream(self, chunks: Iterator[responses.Json]) -> None:
        for chunk in chunks:
            if not self._is_streaming:
                self._is_streaming = True
                self.send_response(200)
                self.send_header("Content-Type", "text/event-stream")
                self.send_header("Cache-Control", "no-cache")
                self.send_header("Transfer-Encoding", "chunked")
                self.end_headers()
            self._event(json.dumps(chunk))
        self._event("[DONE]", is_last=True)

    def _event(self, data: str, is_last: bool = False) -> None:
        event = f"data: {data}\n\n".encode()
        self.wfile.write(b"%x\r\n%s\r\n%s" % (len(event), event, b"0\r\n\r\n" if is_last else b""))
