"""Stock Trainer, TRL, Lightning and accelerate scripts, on one worker and on two: curves, ranks and ETAs.

    python -m benchmarks.stock_scripts [--seconds 90] [--only trainer ...]

Each runs as a sweep of two: a long run whose ETA is read every second, and a short one that learns nothing.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

from gpufleet import Client, schemas
from tests.support.lab import Lab
from tests.support.tiny import save_tiny_model

STOCK = Path(__file__).parents[1] / "tests/e2e/stock"
# By script: its launcher on one node and on two, and about how many epochs it does in a second.
SCRIPTS = {
    "trainer": ("python", "torchrun", 9.0),
    "trl": ("python", "torchrun", 5.0),
    "lightning": ("python", "python", 5.5),
    "accelerate": ("accelerate launch", "accelerate launch", 7.0),
}


def follow(client: Client, job_id: int) -> tuple[schemas.Job, list[tuple[float, float | None]], bool]:
    """Return the ended job, each reading's time and promised end, and whether its curve grew as it ran."""
    readings, cursor, grew = [], "0", 0
    while not (job := client.job(job_id)).state.ended:
        left_s = job.eta.finish_p50_s
        readings.append((time.time(), None if left_s is None else time.time() + left_s))
        page = client.call(schemas.Metrics, "GET", f"/jobs/{job_id}/metrics", params={"cursor": cursor})
        cursor, grew = page.end, grew + any("loss" in point for point in page.items)
        time.sleep(1)
    return job, readings, grew > 2


def errors_of(job: schemas.Job, readings: list[tuple[float, float | None]]) -> list[float]:
    """List each ETA's error as a share of the time left, from a tenth of the run on. No ETA is 100%."""
    assert job.started_at and job.ended_at
    start_s, end_s = job.started_at.timestamp(), job.ended_at.timestamp()
    late = [(at_s, said_s) for at_s, said_s in readings if start_s + (end_s - start_s) / 10 <= at_s < end_s]
    return [1.0 if said_s is None else abs(said_s - end_s) / (end_s - at_s) for at_s, said_s in late]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=90, help="about how long each long run trains")
    parser.add_argument("--only", nargs="+", choices=SCRIPTS)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as top, Lab(Path(top, "lab")) as lab:
        model, client = save_tiny_model(Path(top, "model")), Client(lab.url, lab.connection.token)
        for name in ("birch", "cedar"):
            lab.add_worker(name)
        print("| Script | Workers | Run | Median error of the ETA | Live curve | Ranked first | Model kept |")
        for name, nodes in ((name, nodes) for name in options.only or SCRIPTS for nodes in (1, 2)):
            launcher = SCRIPTS[name][nodes - 1]
            command = f"{launcher} with_{name}.py {model} --nodes {nodes} --lr {{lr}} --epochs {{n}}"
            points = [{"lr": 3e-3, "n": round(options.seconds * SCRIPTS[name][2])}, {"lr": 0, "n": 2}]
            job = {"command": command, "code": str(STOCK), "resources": {"nodes": nodes}}
            sweep = client.submit_sweep(
                job | {"sweep": points, "max_parallel": 1, "project": f"{name}-{nodes}"}
            )
            ended, readings, is_live = follow(client, sweep.job_ids[0])
            assert f"world: {nodes}".encode() in client.log(ended.id, -4096), client.log(
                ended.id, -4096
            ).decode()
            assert client.wait(sweep.job_ids[1]).state == ended.state == "succeeded"
            assert ended.started_at and ended.ended_at
            is_first = client.sweep(sweep.id).best_job_id == ended.id
            is_kept = any(one.path.endswith((".safetensors", ".ckpt")) for one in client.artifacts(ended.id))
            took_s, error = (
                (ended.ended_at - ended.started_at).total_seconds(),
                statistics.median(errors_of(ended, readings)),
            )
            print(
                f"| {name} | {nodes} | {took_s:.0f} s | {error:.1%} | {is_live} | {is_first} | {is_kept} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
