"""Loading base models from a stand-in for the Hub that refuses them, or can't be reached."""

import http.server
import shutil
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest

pytestmark = pytest.mark.slow

REFUSED = ("GatedRepo", "RepoNotFound", "RevisionNotFound")
COMMIT = "c" * 40
# huggingface_hub reads its endpoint on import, so this needs an interpreter of its own. The tests share one.
LOAD_MODELS = """
import sys
import torch
from gpufleet.adapter_spec import AdapterSpec
from trainer.adapters.base import load_base, load_outline
from trainer.errors import TrainingError
print(load_base(AdapterSpec(base_model="lab/tiny", dataset="none"), torch.device("cpu")).revision)
for name in sys.argv[1:]:
    try:
        load_outline(AdapterSpec(base_model=f"lab/{name}", revision="v2", dataset="none"))
    except TrainingError as error:
        print(error)
"""


class RefusingHub(http.server.BaseHTTPRequestHandler):
    """Answers with the Hub's error that the repository is named for, and hangs up on any other request."""

    def do_HEAD(self):
        code = self.path.partition("/lab/")[2].partition("/")[0]
        if code not in REFUSED:
            self.server.hung_up_on.append(self.path)
            return
        self.send_response(404 if code == "RevisionNotFound" else 401)
        self.send_header("X-Error-Code", code)
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_GET = do_HEAD


@pytest.fixture(scope="module")
def loaded(tiny, tmp_path_factory):
    home = tmp_path_factory.mktemp("hf")
    cached = home / "hub" / "models--lab--tiny"
    shutil.copytree(tiny(), cached / "snapshots" / COMMIT)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(COMMIT)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), RefusingHub) as hub:
        hub.hung_up_on = []
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {"HF_HOME": str(home), "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}"}
        command = [sys.executable, "-c", LOAD_MODELS, *REFUSED]
        ran = subprocess.run(command, env=env, capture_output=True, text=True)
        hub.shutdown()
    assert ran.returncode == 0, ran.stderr
    revision, *refusals = ran.stdout.splitlines()
    return SimpleNamespace(revision=revision, refusals=refusals, stderr=ran.stderr, hung_up_on=hub.hung_up_on)


def test_a_host_that_is_cut_off_loads_a_cached_model_without_retrying_the_hub(loaded):
    assert loaded.revision == COMMIT
    assert loaded.hung_up_on and "Retrying" not in loaded.stderr


def test_a_gated_model_a_wrong_name_and_a_wrong_revision_are_told_apart(loaded):
    gated, wrong_name, wrong_revision = loaded.refusals
    assert "Accept its licence" in gated and "HF_TOKEN" in gated and "name" not in gated
    assert "is not on the Hub. Check its name" in wrong_name
    assert "has no branch, tag or commit v2" in wrong_revision
