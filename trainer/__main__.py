"""`gpufleet train JOB_FILE`: train a job's adapter, or a sweep of them, on this machine with no server."""

import argparse
import contextlib
import json
import os
import queue
import re
import shutil
import signal
import sys
from collections import defaultdict
from pathlib import Path

from gpufleet import sweeps
from gpufleet.adapter_spec import HUB_PREFIX, AdapterSpec, is_hub_name
from gpufleet.errors import UserError
from gpufleet.jobfile import read_job_file
from gpufleet.tickets import RUNTIME_MB, Question, Ticket
from gpufleet.units import show_size

from .adapters.seats import LocalSeat, Seat
from .errors import TrainingError
from .runtime import prepare


def seats_of(file: Path, out: Path, start_from: Path | None = None) -> list[LocalSeat]:
    spec = read_job_file(file)
    if spec.adapter is None:
        raise TrainingError(f"{file} is not of kind adapter or ddp.")
    seats = []
    for number, (point, job) in enumerate(spec.variants() if spec.sweep else [({}, spec)], start=1):
        assert job.adapter
        if job.adapter.init_from:
            raise TrainingError(
                "adapter.init_from needs a server. Download that adapter, and give --start-from."
            )
        label = sweeps.label(point)
        folder = out / re.sub(r"[^\w.=-]+", "_", f"{number}-{label}")[:100] if point else out
        ticket = Ticket(
            job=str(number),
            name=job.name or folder.name,
            settings=_beside(job.adapter, file.parent),
            folder=file.parent,
            out=folder,
            checkpoints=folder / "checkpoints",
            metrics=folder / "metrics.jsonl",
            start_from=start_from,
            contest="sweep" if spec.early_stopping else None,
        )
        seats.append(LocalSeat(ticket, f"[{label}] " if point else ""))
    return seats


def _beside(settings: AdapterSpec, folder: Path) -> AdapterSpec:
    """Paths in a job file are relative to it."""

    def located(setting: str, named: str) -> str:
        is_on_the_hub = setting != "chat_template" and is_hub_name(named) and not (folder / named).exists()
        return HUB_PREFIX * is_on_the_hub + named

    changes = settings.changed_files(located)
    if (folder / settings.base_model[:255] / "config.json").is_file():
        changes["base_model"] = str((folder / settings.base_model).resolve())
    return settings.model_copy(update=changes)


def train(seats: list[LocalSeat]) -> None:
    from .adapters.base import choose_device, load_base, load_outline
    from .adapters.engine import Engine
    from .adapters.screening import passes

    groups: dict[object, list[LocalSeat]] = defaultdict(list)
    for seat in seats:
        settings = seat.ticket.settings
        groups[settings.base if settings.share_base else seat].append(seat)
    for group in groups.values():
        if group[0].stop.is_set():
            return
        settings = group[0].ticket.settings
        print(f"Loading {settings.base_model}", flush=True)
        outline = load_outline(settings)
        if not (admitted := [seat for seat in group if passes(seat, outline)]):
            continue
        arrivals: queue.Queue[Seat | None] = queue.Queue()
        for seat in admitted:
            seat.ticket.out.mkdir(parents=True, exist_ok=True)
            (seat.ticket.out / "metrics.jsonl").unlink(missing_ok=True)
            arrivals.put(seat)
        arrivals.put(None)
        Engine(load_base(settings, choose_device()), settings.schedule).run(arrivals)
    for seat in seats:
        if seat.exit_code == 0:
            shutil.rmtree(seat.ticket.checkpoints, ignore_errors=True)


def _print_estimates(seats: list[LocalSeat]) -> None:
    from .adapters.base import choose_device, has_bf16
    from .adapters.estimate import estimate

    device = choose_device()
    for seat in seats:
        question = Question.about(seat.ticket.settings, device.type, has_bf16(device))
        answer = estimate(question)
        parts = {
            "weights": answer.weights_mb,
            "adapter and optimizer": answer.adapter_mb,
            "activations": answer.activations_mb,
            "runtime": RUNTIME_MB[question.device],
        }
        listed = ", ".join(f"{name} {show_size(mb)}" for name, mb in parts.items())
        seat.say(f"{show_size(sum(parts.values()))} on {question.device}, in {question.precision}: {listed}")


def _print_preview(seat: LocalSeat, count: int, as_json: bool) -> None:
    from .adapters.base import load_outline
    from .adapters.preview import preview

    with contextlib.redirect_stdout(sys.stderr):
        shown = preview(seat.ticket, load_outline(seat.ticket.settings), count)
    if shown.refusal and not shown.examples:
        raise TrainingError(shown.refusal)
    print(json.dumps(shown.model_dump(), indent=2) if as_json else shown.in_words())


def _print_ranking(seats: list[LocalSeat]) -> None:
    done = [seat.ticket.out for seat in seats if seat.exit_code == 0]
    results = [(json.loads((out / "training.json").read_bytes()), out) for out in done]
    ranked = sorted(results, key=lambda pair: (pair[0]["stopped_early"], pair[0]["val_loss"] or 0))
    for summary, out in ranked:
        loss = "" if summary["val_loss"] is None else f"validation loss {summary['val_loss']:.4f} "
        print(f"{out}: {loss}after {summary['steps']} steps")


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="gpufleet train", description="Train adapters here, with no server."
    )
    parser.add_argument("job", type=Path, help="a job file of kind adapter or ddp")
    parser.add_argument("--out", type=Path, help="where the result goes (default: adapter, or output)")
    parser.add_argument("--start-from", type=Path, help="the folder of an adapter to go on from")
    parser.add_argument("--estimate", action="store_true", help="print the memory needed, and train nothing")
    parser.add_argument(
        "--preview",
        type=int,
        nargs="?",
        const=5,
        metavar="N",
        help="print the first N rows (default: 5) as the model will see them, and train nothing",
    )
    parser.add_argument("--json", action="store_true", help="print the preview as JSON")
    arguments = parser.parse_args()
    if arguments.preview is not None and arguments.preview < 1:
        parser.error("--preview takes a number of rows, 1 or more")
    if arguments.json and not arguments.preview:
        parser.error("--json is for --preview; add that, or leave it out")
    if read_job_file(arguments.job).kind == "ddp":
        if arguments.preview or arguments.estimate:
            raise TrainingError("--preview and --estimate are for jobs of kind adapter. Leave them out.")
        out = ["--out", str(arguments.out or "output")]
        os.execv(sys.executable, [sys.executable, "-P", "-m", "trainer.parallel", str(arguments.job), *out])
    seats = seats_of(arguments.job, arguments.out or Path("adapter"), arguments.start_from)
    with prepare():
        from .adapters import engine  # noqa: F401

    if arguments.preview:
        if len(seats) > 1:
            print("The preview is of the sweep's first job.", file=sys.stderr)
        _print_preview(seats[0], arguments.preview, arguments.json)
        return 0
    if arguments.estimate:
        _print_estimates(seats)
        return 0

    def stop(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        print("Saving checkpoints. The same command goes on from them.", flush=True)
        for seat in seats:
            seat.stop.set()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
    train(seats)
    _print_ranking(seats)
    return max(1 if seat.exit_code is None else seat.exit_code for seat in seats)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (TrainingError, UserError) as error:
        sys.exit(f"TrainingError: {'; '.join(str(error).splitlines())}")
