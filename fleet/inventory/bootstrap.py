"""Install gpufleet's worker on this host: fetch the server's wheel, and run the installer that is in it.

The server hands this file out as install.py. It needs the standard library alone.
"""

import argparse
import importlib
import ipaddress
import json
import os
import ssl
import sys
import tempfile
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

# The server fills this in if hosts have no other way to know its certificate.
CERTIFICATE = ""


def trust(server: str, certificate: str) -> ssl.SSLContext:
    context = ssl.create_default_context(cadata=certificate or None)
    if certificate:
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        host = urllib.parse.urlsplit(server).hostname or ""
        # The certificate names the server's public host, and a worker beside it may use loopback.
        try:
            context.check_hostname = not ipaddress.ip_address(host).is_loopback
        except ValueError:
            context.check_hostname = host != "localhost"
    return context


def fetch_wheel(server: str, token: str, certificate: str, name: str, folder: str) -> Path:
    request = urllib.request.Request(f"{server.rstrip('/')}/api/v1/worker/wheels/{name}")
    request.add_unredirected_header("Authorization", f"Bearer {token}")
    try:
        with urllib.request.urlopen(request, timeout=120, context=trust(server, certificate)) as response:
            path = Path(folder, Path(response.headers.get_filename() or name).name)
            path.write_bytes(response.read())
            return path
    except urllib.error.HTTPError as error:
        is_ours = error.headers.get_content_type() == "application/json"
        sys.exit(f"Error: {json.load(error)['detail'] if is_ours else error}")
    except OSError as error:
        sys.exit(f"Error: Can't fetch the worker from {server} ({error}).")


def main() -> None:
    if sys.version_info[:2] < (3, 10):  # noqa: UP036 (it runs on the host's own Python)
        sys.exit("Error: The installer needs Python 3.10 or later. Start the command with a newer one.")
    parser = argparse.ArgumentParser(prog="install.py", add_help=False, allow_abbrev=False)
    parser.add_argument("--server", required=True)
    parser.add_argument("--token", required=True)
    parser.add_argument("--ca-cert", type=argparse.FileType())
    given, rest = parser.parse_known_args()
    certificate = given.ca_cert.read() if given.ca_cert else CERTIFICATE
    with tempfile.TemporaryDirectory() as folder:
        wheel, pip = (
            fetch_wheel(given.server, given.token, certificate, name, folder) for name in ("gpufleet", "pip")
        )
        sys.path.insert(0, str(wheel))
        installer = importlib.import_module("worker.install.main")
        try:
            joining = ["--server", given.server, "--token", given.token]
            command = installer.install(wheel, pip, certificate, [*joining, *rest])
        except (installer.UserError, OSError) as error:
            sys.exit(f"Error: {error}")
    if command:
        sys.stdout.flush()
        os.execv(command[0], command)


if __name__ == "__main__":
    main()
