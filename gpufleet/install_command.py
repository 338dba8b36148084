"""The one line that installs a worker on a host with only Python, and enrols it."""

import json
import shlex

SCRIPT_PATH = "/api/v1/worker/install.py"
_FETCH = "import urllib.request as u;exec(u.urlopen({url}).read())"
# The host doesn't know the server's certificate yet, so the digest vouches for the script, which brings it.
_FETCH_PINNED = (
    "import hashlib,ssl,sys,urllib.request as u;"
    "s=u.urlopen({url},context=ssl._create_unverified_context()).read();"
    'exec(s) if hashlib.sha256(s).hexdigest()=="{digest}" '
    'else sys.exit("Not the expected installer. Make a new command.")'
)


def install_command(server: str, token: str, script_sha256: str = "", name: str = "") -> str:
    url = json.dumps(server + SCRIPT_PATH)
    code = (_FETCH_PINNED if script_sha256 else _FETCH).format(url=url, digest=script_sha256)
    words = ["python3", "-I", "-c", code, "--server", server, "--token", token]
    return shlex.join([*words, *["--name", name] * bool(name)])
