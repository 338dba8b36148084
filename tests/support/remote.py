"""A fleet whose one host takes no inbound connection: under `gpufleet up`, or in production behind nginx."""

import contextlib
import random
import secrets
import subprocess
from pathlib import Path

import httpx2

from gpufleet.connection import Connection
from tests.support import services
from tests.support.lab import Lab, Process
from tests.support.programs import needs_root, program
from tests.support.waiting import until

NGINX_FILE = Path(__file__).parents[2] / "deploy" / "nginx.conf"
_NO_WAY_IN = 'table inet wall { chain input { type filter hook input priority 0; iif "eth0" tcp flags & (syn | ack) == syn reject with tcp reset; }; }'  # noqa: E501


@contextlib.contextmanager
def walled_host():
    """Yields both addresses of a link to a new namespace, ours first, and what runs a command there."""
    needs_root("make a network namespace")
    ip, nft, name = program("ip", "iproute2"), program("nft", "nftables"), f"gf{secrets.token_hex(4)}"
    network = f"10.214.{random.SystemRandom().randrange(256)}"
    within = ["nsenter", f"--net=/run/netns/{name}"]
    try:
        for words in (
            f"netns add {name}",
            f"link add {name} type veth peer name eth0 netns {name}",
            f"address add {network}.1/30 dev {name}",
            f"link set {name} up",
            f"-n {name} address add {network}.2/30 dev eth0",
            f"-n {name} link set eth0 up",
            f"-n {name} link set lo up",
        ):
            subprocess.run([ip, *words.split()], check=True)
        subprocess.run([*within, nft, _NO_WAY_IN], check=True)
        yield f"{network}.1", f"{network}.2", within
    finally:
        subprocess.run([ip, "link", "delete", name])
        subprocess.run([ip, "netns", "delete", name])


@contextlib.contextmanager
def nginx(folder, address, server_port):
    """Runs the shipped file on one address, with only its paths and the server's port changed."""
    request = f"req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN={address}"
    request += f" -addext subjectAltName=IP:{address} -keyout key.pem -out cert.pem"
    subprocess.run(
        [program("openssl", "openssl"), *request.split()], cwd=folder, check=True, capture_output=True
    )
    site = (
        NGINX_FILE.read_text().replace("/etc/gpufleet", str(folder)).replace("listen ", f"listen {address}:")
    )
    site = site.replace("127.0.0.1:8400", f"127.0.0.1:{server_port}")
    main = f"daemon off; master_process off; pid {folder}/nginx.pid; events {{ worker_connections 4096; }}"
    (folder / "nginx.conf").write_text(f"{main}\nhttp {{\n{site}\n}}")
    argv = [program("nginx", "nginx-light"), "-e", "stderr", "-c", folder / "nginx.conf"]
    proxy = Process(argv, None, folder / "nginx.log")
    try:
        yield folder / "cert.pem"
    finally:
        proxy.kill()


@contextlib.contextmanager
def remote_lab(folder, mode, *worker_options):
    """Yields a lab with the node birch. `mode` is up or nginx."""
    with contextlib.ExitStack() as stack:
        ours, theirs, within = stack.enter_context(walled_host())
        if mode == "up":
            lab = stack.enter_context(Lab(folder, "--host", ours))
        else:
            env = stack.enter_context(services.stack()).env
            env |= {"GPUFLEET_PUBLIC_URL": f"https://{ours}", "GPUFLEET_NODE_REDIS_URL": "none"}
            lab = stack.enter_context(Lab(folder, "--processes", 2, env=env, command="server"))
            certificate = stack.enter_context(nginx(folder, ours, lab.url.rpartition(":")[2]))
            lab.reach_by(Connection(f"https://{ours}", lab.connection.token, str(certificate)))
            until(lambda: _answers(lab), lambda: (folder / "nginx.log").read_text())
            worker_options += ("--ca-cert", certificate)
        lab.host_address = theirs
        lab.add_worker("birch", *worker_options, prefix=within)
        yield lab


def _answers(lab):
    with contextlib.suppress(httpx2.TransportError):
        return lab.http.get("/me").is_success
    return False
