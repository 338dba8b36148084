"""The worker's calls to the server."""

import secrets
import socket
import time
from pathlib import Path
from typing import IO, TypeVar
from urllib.parse import quote, urlsplit
from uuid import UUID

import httpx2

from gpufleet import transfer, wire
from gpufleet.connection import ApiError, Connection, Unreachable, clean_url, send
from gpufleet.errors import UserError
from worker.supervisor.processes import boot_id

M = TypeVar("M", bound=wire.Message)
ENROL_TIMEOUT_S = 10


def _post(http: httpx2.Client, path: str, message: wire.Message, reply: type[M]) -> M:
    headers = {"Content-Type": "application/json"}
    request = http.build_request("POST", path, content=message.model_dump_json(), headers=headers)
    return reply.model_validate_json(send(http, request).content)


def enrol(home: Path, name: str, url: str | None, token: str | None, ca_cert: str | None) -> Connection:
    """Return the node's own credential: the stored one, or a new one obtained with a join token."""
    path, offer_path = home / "credential.json", home / "credential.offered.json"
    stored = Connection.load(path)
    url = clean_url(url) if url else None
    ca_cert = str(Path(ca_cert).resolve()) if ca_cert else None
    if stored:
        url, ca_cert = url or stored.url, ca_cert or stored.ca_cert
    if url and stored:
        connection = Connection(url, stored.token, ca_cert)
        if not (token and _is_refused(connection)):
            if connection != stored:
                connection.save(path)
            return connection
    if not (url and token):
        raise UserError(
            "This worker has not enrolled yet. Give --server and --token; "
            'the dashboard\'s "Add a node" page has the whole command.'
        )
    # The credential is on disk before the server hears of it, so a crash in between loses nothing.
    offered = Connection.load(offer_path)
    connection = Connection(url, offered.token if offered else "gfn_" + secrets.token_urlsafe(32), ca_cert)
    connection.save(offer_path)
    enrolment = wire.Enrolment(protocol=wire.PROTOCOL, name=name, credential=connection.token)
    _ask_to_join(Connection(url, token, ca_cert), enrolment)
    offer_path.replace(path)
    return connection


def _is_refused(connection: Connection) -> bool:
    with connection.open() as http:
        try:
            send(http, http.build_request("GET", "/worker/whoami"))
        except UserError as error:
            return isinstance(error, ApiError) and error.status == 401
    return False


def _ask_to_join(connection: Connection, enrolment: wire.Enrolment) -> None:
    deadline = time.monotonic() + ENROL_TIMEOUT_S
    with connection.open() as http:
        while True:
            try:
                _post(http, "/worker/enrol", enrolment, wire.Enrolled)
                return
            except Unreachable as error:
                if time.monotonic() > deadline or "CERTIFICATE" in str(error):
                    raise
                time.sleep(0.5)


class Server:
    def __init__(self, connection: Connection, home: Path) -> None:
        self.connection, self.url = connection, connection.url
        self.http = connection.open(timeout_s=wire.POLL_S + 15)
        # A restarted worker has the same boot and folder. A copy of its home has not.
        self.machine = f"{boot_id()}:{home.stat().st_dev}:{home.stat().st_ino}"
        self.http.headers[wire.MACHINE_HEADER] = self.machine

    def sync(self, message: wire.Sync) -> wire.SyncReply:
        return _post(self.http, "/worker/sync", message, wire.SyncReply)

    def claim(self, launch: UUID, nonce: str) -> wire.Order:
        return _post(self.http, f"/worker/launches/{launch}/claim", wire.Claim(nonce=nonce), wire.Order)

    def ready(self, launch: UUID) -> list[str]:
        """Report that this part of a gang could start now. Return the nodes that can't yet."""
        return _post(
            self.http, f"/worker/launches/{launch}/ready", wire.Message(), wire.Readiness
        ).waiting_for

    def messages(self, wait_s: float) -> list[object]:
        request = self.http.build_request("GET", "/worker/messages", params={"wait": wait_s})
        messages: list[object] = send(self.http, request).json()
        return messages

    def gang_has_failed(self, launch: UUID) -> bool | None:
        return _post(self.http, f"/worker/launches/{launch}/outcome", wire.Message(), wire.GangOutcome).failed

    def fetch(self, launch: UUID, sha256: str, target: Path) -> None:
        """Download a file, or the rest of it. After a break, call again."""
        transfer.download(
            self.http, f"/worker/launches/{launch}/blobs/{sha256}", target, sha256, lambda: False
        )

    def fetch_small(self, launch: UUID, hashes: list[str]) -> list[bytes]:
        return _post(
            self.http, f"/worker/launches/{launch}/blobs", wire.Hashes(hashes=hashes), wire.Contents
        ).contents

    def offer(self, launch: UUID, area: str, manifest: wire.Manifest) -> list[str]:
        """Send a manifest. Return the hashes of the contents that the server lacks."""
        return _post(self.http, f"/worker/launches/{launch}/manifests/{area}", manifest, wire.Hashes).hashes

    def deliver(self, launch: UUID, area: str, path: str, file: IO[bytes], sha256: str | None = None) -> None:
        """Upload a file, or the rest of it. After a break, call again."""
        url = f"/worker/launches/{launch}/files/{area}/{quote(path)}"
        transfer.upload(self.http, url, file, lambda: False, sha256=sha256)

    def seal(self, launch: UUID, area: str, seal: wire.Seal) -> None:
        """Say that an area is whole. A draft then becomes the launch's checkpoint."""
        _post(self.http, f"/worker/launches/{launch}/checkpoints/{area}", seal, wire.Message)

    def discard(self, launch: UUID, draft: str) -> None:
        send(self.http, self.http.build_request("DELETE", f"/worker/launches/{launch}/checkpoints/{draft}"))

    def fetched(self, launch: UUID, result: wire.Fetched) -> None:
        _post(self.http, f"/worker/launches/{launch}/fetched", result, wire.Message)

    def fetch_wheel(self, project: str, folder: Path) -> Path:
        response = send(self.http, self.http.build_request("GET", f"/worker/wheels/{project}"))
        path = folder / Path(response.headers["Content-Disposition"].split('"')[1]).name
        path.write_bytes(response.content)
        return path

    def local_address(self) -> str:
        """Return this host's address on the route to the server. A UDP connect sends nothing."""
        try:
            family, *_, target = socket.getaddrinfo(urlsplit(self.url).hostname, 9, type=socket.SOCK_DGRAM)[0]
            with socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.connect(target)
                return str(probe.getsockname()[0])
        except OSError:
            return ""
