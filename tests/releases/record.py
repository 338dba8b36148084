"""Record a release: what it stores, and what programs may rely on. No record is ever changed afterwards.

python -m tests.releases.record
"""

import json
import shutil
import sys
import tarfile
from pathlib import Path

import gpufleet
from gpufleet import wire
from tests.releases import surface
from tests.support.archives import tar_of
from tests.support.contents import everything
from tests.support.lab import Lab, gate
from tests.support.tiny import save_tiny_model
from tests.support.training import write_sums
from tests.support.waiting import until

HERE = Path(__file__).parent
# Stored files name it, so it says nothing of whoever made the record.
FOLDER = Path("/tmp/gpufleet-release")
BASE = "lab/tiny"
DDP = """
import os, time, torch

def build(params):
    x = torch.randn(64, 8)

    def loss(model, batch):
        time.sleep(float(os.environ.get("PACE", 0)))
        return torch.nn.functional.mse_loss(model(batch[0]), batch[1])

    return {
        "model": torch.nn.Linear(8, 1),
        "dataset": torch.utils.data.TensorDataset(x, x.sum(1, keepdim=True)),
        "loss": loss,
        "optimizer": lambda parameters: torch.optim.Adam(parameters, 0.01),
    }
"""


def worker_env(folder):
    return {"HF_HUB_CACHE": str(folder / "models"), "HF_HUB_OFFLINE": "1"}


def cache_a_model():
    repository, revision = FOLDER / "models" / f"models--{BASE.replace('/', '--')}", "0" * 40
    save_tiny_model(repository / "snapshots" / revision)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(revision)


def use(lab):
    """Leaves two jobs paused at a checkpoint, and one whose end only its worker's home knows of."""
    options = ["--simulate", "a100:81920", "--cpus", 2, "--no-cgroups"]
    worker = lab.add_worker("birch", *options, env=worker_env(FOLDER) | {"PACE": "0.1"})
    lab.http.post(
        "/nodes/import", content="name,gpus,gpu_type,vram_mb,labels\nfir,2,l40s,46068,room=cellar\n"
    )
    token = lab.add_person("ann")
    lab.http.put("/secrets/KEY", json={"value": "open sesame"})
    lab.cli("projects", "set", "vision", "--gpus", 4)
    lab.cli("datasets", "set", "sums", f"birch={FOLDER}")
    script = 'echo {n} ✓ | tee "$GPUFLEET_OUTPUT_DIR/n"; echo \'{"loss": {n}}\' > "$GPUFLEET_METRICS_FILE"'
    for job in lab.post("/sweeps", command=script, sweep={"n": [1, 2]}, resources={"vram": "1GiB"})[
        "job_ids"
    ]:
        lab.ended(job)
    lab.run("exit 3", retries=1, project="vision")

    def upload(data):
        return lab.http.post("/uploads", content=data).json()["ref"]

    dataset = upload(write_sums(FOLDER / "sums.jsonl").read_bytes())
    adapter = {"base_model": BASE, "dataset": dataset, "batch_size": 2, "checkpoint_every": "0.3s"}
    assert lab.run(None, kind="adapter", adapter=adapter | {"steps": 2}, resources={"cpus": 1})["adapter_id"]
    ddp = {"entry": "line.py:build", "steps": 200, "checkpoint_every": "1s"}
    paused = [
        {"kind": "adapter", "adapter": adapter | {"steps": 400}, "resources": {"cpus": 1}},
        {"kind": "ddp", "ddp": ddp, "code": upload(tar_of({"line.py": DDP}))},
    ]
    paused = [pause_at_a_checkpoint(lab, lab.submit(None, preemptible=True, **job)) for job in paused]
    until(lambda: not any((FOLDER / "birch" / "launches").iterdir()))
    unreported = lab.submit(
        f'echo before; {gate(FOLDER / "go")}; echo after | tee "$GPUFLEET_OUTPUT_DIR/last"'
    )
    lab.printed(unreported, "before")
    worker.kill()
    (FOLDER / "go").touch()
    until(lambda: any(FOLDER.glob("birch/launches/*/exit.json")))
    return {"paused": paused, "unreported": unreported, "anns_token": token, "shown": everything(lab)}


def pause_at_a_checkpoint(lab, job):
    until(lambda: lab.get(f"/jobs/{job}/artifacts", checkpoint=True)["items"], lambda: lab.log(job), 180)
    lab.post("/nodes/birch/drain", reason="upkeep", deadline="0.1s")
    lab.wait_for(job, lambda job: job["state"] == "queued")
    lab.post(f"/jobs/{job}/pause")
    lab.post("/nodes/birch/uncordon")
    lab.wait_for(job, lambda job: "paused" in job["placement"]["summary"])
    return job


def pack(target):
    for path in FOLDER.glob("birch/launches/*/run.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"env": {}}))

    def anonymous(entry):
        if entry.isfile():
            assert sys.prefix.encode() not in (FOLDER / entry.name).read_bytes(), entry.name
        entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
        return entry

    with tarfile.open(target, "w:xz") as tar:
        for name in ("server", "birch", "models", "backup.zip", "expected.json"):
            tar.add(FOLDER / name, name, filter=anonymous)


def main():
    release = HERE / gpufleet.__version__
    release.mkdir()
    FOLDER.mkdir()
    try:
        cache_a_model()
        with Lab(FOLDER) as lab:
            (FOLDER / "expected.json").write_text(json.dumps(use(lab)))
            lab.cli("backup", FOLDER / "backup.zip", "--home", lab.home)
            (release / "openapi.json").write_bytes(lab.http.get("/openapi.json").content)
        pack(release / "state.tar.xz")
    finally:
        shutil.rmtree(FOLDER)
    (release / "names.txt").write_text("\n".join(surface.names()) + "\n")
    if not (messages := HERE / f"protocol-{wire.PROTOCOL}.json").exists():
        messages.write_text(json.dumps(surface.messages()) + "\n")


if __name__ == "__main__":
    main()
