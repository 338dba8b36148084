"""Where the server is, and how to reach it."""

import ipaddress
import json
import os
import ssl
from dataclasses import asdict, dataclass
from pathlib import Path
from urllib.parse import urlsplit

import httpx2

from gpufleet.errors import UserError
from gpufleet.files import write_private

API = "/api/v1"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def clean_url(url: str) -> str:
    try:
        parts = urlsplit(url.strip())
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return f"{parts.scheme}://{parts.netloc}"
    except ValueError:
        pass
    raise UserError(f"{url!r} is not a server address. Write it as http://HOST:PORT or https://HOST:PORT.")


@dataclass(frozen=True)
class Connection:
    url: str
    token: str
    ca_cert: str | None = None

    def open(self, timeout_s: float = 60) -> httpx2.Client:
        local = is_loopback(urlsplit(self.url).hostname or "")
        if not (self.token.isascii() and self.token.isprintable() and self.token):
            raise UserError("The token is empty or holds odd characters. Copy it again.")
        return httpx2.Client(
            base_url=self.url + API,
            headers={"Authorization": f"Bearer {self.token}"},
            timeout=httpx2.Timeout(timeout_s, connect=10),
            # A worker's heartbeat must never wait for a connection behind its jobs' transfers.
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=20),
            verify=self.trust(),
            trust_env=not local,
        )

    def trust(self) -> ssl.SSLContext | bool:
        """Return what the server's certificate is checked against; True for the usual authorities."""
        if not self.ca_cert:
            return True
        try:
            context = ssl.create_default_context(cafile=self.ca_cert)
        except OSError as error:
            raise UserError(f"Can't read the certificate {self.ca_cert}: {error}") from None
        # The file may be the server's own certificate, which names its public host and not loopback.
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        context.check_hostname = not is_loopback(urlsplit(self.url).hostname or "")
        return context

    def save(self, path: Path) -> None:
        write_private(path, json.dumps({key: value for key, value in asdict(self).items() if value}) + "\n")

    @classmethod
    def load(cls, path: Path) -> "Connection | None":
        try:
            data = json.loads(path.read_text(encoding="utf-8"))
            return cls(data["url"], data["token"], data.get("ca_cert"))
        except FileNotFoundError:
            return None
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(f"Can't read {path} ({error}). Delete it, then log in or enrol again.") from None


def saved_path(name: str) -> Path:
    """Return the file of a saved connection: `login` from `gpufleet login`, `local` from `gpufleet up`."""
    return Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config").expanduser() / "gpufleet" / f"{name}.json"


def find_connection(
    url: str | None = None, token: str | None = None, ca_cert: str | None = None
) -> Connection:
    own_url = os.environ.get("GPUFLEET_URL")
    if not (url and own_url) or clean_url(url) == clean_url(own_url):
        token = token or os.environ.get("GPUFLEET_TOKEN", "").strip()
    url, ca_cert = url or own_url, ca_cert or os.environ.get("GPUFLEET_CA_CERT")
    if url and token:
        return Connection(clean_url(url), token, ca_cert)
    for name in ("login", "local"):
        saved = Connection.load(saved_path(name))
        # A saved token goes to the server that issued it, and to no other.
        if saved and (not url or clean_url(url) == saved.url):
            return Connection(saved.url, token or saved.token, ca_cert or saved.ca_cert)
    if url:
        raise UserError(f"No token for {url}. Set GPUFLEET_TOKEN, or run `gpufleet login {url}`.")
    raise UserError("No server is known. Run `gpufleet login URL`, or start one here with `gpufleet up`.")


class ApiError(UserError):
    def __init__(self, response: httpx2.Response) -> None:
        self.status = response.status_code
        response.read()
        self.errors: list[dict[str, str]] = []
        try:
            detail, self.errors = str(response.json()["detail"]), response.json().get("errors", [])
        except (ValueError, KeyError, TypeError):
            detail = f"The server answered {self.status} {response.reason_phrase}. Check its address and log."
        super().__init__(detail)


class Unreachable(UserError):
    """The server did not answer, or failed. Trying again later may work."""

    status: int | None = None
    """The HTTP status, if there was an answer."""

    @property
    def is_outage(self) -> bool:
        """Tell whether waiting should cure it, unlike a failure that this one request causes."""
        return self.status != 500


def failure(text: str, status: int) -> Unreachable:
    error = Unreachable(text)
    error.status = status
    return error


def send(http: httpx2.Client, request: httpx2.Request, stream: bool = False) -> httpx2.Response:
    try:
        response = http.send(request, stream=stream)
    except httpx2.TransportError as error:
        advice = "Pass its certificate with --ca-cert." if "CERTIFICATE" in str(error) else "Is it running?"
        server = f"{request.url.scheme}://{request.url.netloc.decode()}"
        raise Unreachable(f"Can't reach the server at {server} ({error or 'timed out'}). {advice}") from None
    if response.status_code >= 500 or response.status_code == 408:
        raise failure(str(ApiError(response)), response.status_code)
    if not response.is_success:
        raise ApiError(response)
    return response
