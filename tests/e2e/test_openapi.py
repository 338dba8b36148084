"""Schemathesis against the real server, with something stored for the routes to find."""

import os
import subprocess

from tests.support.lab import GPUFLEET, free_port
from tests.support.tiny import save_tiny_model
from tests.support.training import write_sums

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
# These would lock the fuzzer out, or have the server call an address that it made up.
LEFT_OUT = ["DELETE /api/v1/tokens/{token_id}", "PUT /api/v1/destinations/{name}"]
KNOWN = """
[parameters]
"path.job_id" = 1
"path.sweep_id" = 1
"path.adapter_id" = 1
"path.name" = "birch"
"path.username" = "ann"
"path.path" = "result"
"""


def test_no_request_gets_a_5xx_or_an_answer_that_the_document_does_not_describe(new_lab, tmp_path):
    lab = new_lab()
    worker = lab.add_worker("birch", "--simulate", "a100:81920")
    lab.add_person("ann")
    lab.run('echo hello | tee "$GPUFLEET_OUTPUT_DIR/result"; exit 1', resources={"gpus": 1}, project="birch")
    adapter = {
        "base_model": str(save_tiny_model(tmp_path / "model")),
        "dataset": str(write_sums(tmp_path / "sums.jsonl")),
        "steps": 1,
    }
    assert lab.run(None, kind="adapter", adapter=adapter, resources={"cpus": 1})["adapter_id"] == 1
    lab.http.put("/destinations/birch", json={"url": f"json://127.0.0.1:{free_port()}"})
    worker.kill()  # What the fuzzer submits must never run.
    lab.post("/sweeps", command="echo {n}", sweep={"n": [1, 2]})
    (tmp_path / "schemathesis.toml").write_text(KNOWN)
    argv = [GPUFLEET.with_name("schemathesis"), "run", f"{lab.url}/api/v1/openapi.json", "--checks", CHECKS]
    argv += [
        "-H",
        f"Authorization: Bearer {lab.connection.token}",
        "--seed",
        "1",
        "--phases",
        os.environ.get("FUZZ_PHASES", "examples,fuzzing"),
    ]
    argv += ["--max-examples", os.environ.get("FUZZ_EXAMPLES", "10"), "--generation-database", "none"]
    argv += [word for name in LEFT_OUT for word in ("--exclude-name", name)]
    result = subprocess.run(
        [*argv, "--suppress-health-check", "all"], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Traceback" not in lab.server.output
