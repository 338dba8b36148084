"""`gpufleet train JOB_FILE`: train a job's adapter, or a sweep of them, on this machine with no server."""

import argparse
import contextlib
import json
import os
import re
import shutil
import signal
import sys
from collections import defaultdict
from pathlib import Path

from gpufleet import base_layouts, sweeps
from gpufleet.adapter_spec import HUB_PREFIX, AdapterSpec, is_hub_name
from gpufleet.errors import UserError
from gpufleet.jobfile import read_job_file
from gpufleet.trainer_config import RUNTIME_MB, Question, TrainerConfig
from gpufleet.units import show_size

from .adapters.job_handles import LocalHandle, queued
from .errors import TrainingError
from .runtime import prepare


def handles_of(file: Path, out: Path, start_from: Path | None = None) -> list[LocalHandle]:
    spec = read_job_file(file)
    if spec.adapter is None:
        raise TrainingError(f"{file} is not of kind adapter or ddp.")
    handles = []
    for number, (point, job) in enumerate(spec.variants() if spec.sweep else [({}, spec)], start=1):
        assert job.adapter
        if job.adapter.init_from:
            raise TrainingError(
                "adapter.init_from needs a server. Download that adapter, and give --start-from."
            )
        label = sweeps.label(point)
        folder = out / re.sub(r"[^\w.=-]+", "_", f"{number}-{label}")[:100] if point else out
        config = TrainerConfig(
            job=str(number),
            name=job.name or folder.name,
            settings=_resolve_paths(job.adapter, file.parent),
            folder=file.parent,
            out=folder,
            checkpoints=folder / "checkpoints",
            metrics=folder / "metrics.jsonl",
            start_from=start_from,
            batch_cards=job.batch_cards if job.adapter.shard is True else 1,
            early_stopping_group="sweep" if spec.early_stopping else None,
        )
        handles.append(LocalHandle(config, f"[{label}] " if point else ""))
    return handles


def _resolve_paths(settings: AdapterSpec, folder: Path) -> AdapterSpec:
    """Return the settings with their paths resolved against the job file's folder."""

    def located(setting: str, named: str) -> str:
        is_on_the_hub = setting != "chat_template" and is_hub_name(named) and not (folder / named).exists()
        return HUB_PREFIX * is_on_the_hub + named

    changes = settings.changed_files(located)
    if (folder / settings.base_model[:255] / "config.json").is_file():
        changes["base_model"] = str((folder / settings.base_model).resolve())
    return settings.model_copy(update=changes)


def train(handles: list[LocalHandle]) -> None:
    from .adapters.base import load_outline
    from .adapters.screening import passes_screening
    from .adapters.starting import Resources, engine_for

    groups: dict[object, list[LocalHandle]] = defaultdict(list)
    for handle in handles:
        settings = handle.config.settings
        groups[settings.base if settings.share_base else handle].append(handle)
    for group in groups.values():
        if group[0].stop.is_set():
            return
        settings = group[0].config.settings
        print(f"Loading {settings.base_model}", flush=True)
        outline = load_outline(settings)
        if not (admitted := [handle for handle in group if passes_screening(handle, outline)]):
            continue
        for handle in admitted:
            handle.config.out.mkdir(parents=True, exist_ok=True)
            (handle.config.out / "metrics.jsonl").unlink(missing_ok=True)
        cards = group[0].config.batch_cards
        with engine_for(settings, outline, Resources(cards=cards if cards > 1 else None), admitted) as engine:
            engine.run(queued(admitted))
    for handle in handles:
        if handle.exit_code == 0:
            shutil.rmtree(handle.config.checkpoints, ignore_errors=True)


def _print_estimates(handles: list[LocalHandle]) -> None:
    from .adapters.base import choose_device, has_bf16
    from .adapters.estimate import estimate

    device = choose_device()
    for handle in handles:
        question = Question.about(handle.config.settings, device.type, has_bf16(device))
        answer = estimate(question)
        parts = {
            "weights": answer.weights_mb,
            "adapter and optimizer": answer.adapter_mb,
            "activations": answer.activations_mb,
            "runtime": RUNTIME_MB[question.device],
        }
        listed = ", ".join(f"{name} {show_size(mb)}" for name, mb in parts.items())
        handle.say(
            f"{show_size(sum(parts.values()))} on {question.device}, in {question.true_precision}: {listed}"
        )
        if answer.window_mb:
            rest_mb = answer.adapter_mb + answer.recomputed_mb + RUNTIME_MB[question.device]
            handle.say(
                f"{show_size(base_layouts.streamed_mb(answer) + rest_mb)} with the base streamed, or "
                f"{show_size(base_layouts.sharded_mb(answer, 2) + rest_mb)} on each of two with it sharded"
            )


def _print_preview(handle: LocalHandle, count: int, as_json: bool) -> None:
    from .adapters.base import load_outline
    from .adapters.preview import preview

    with contextlib.redirect_stdout(sys.stderr):
        shown = preview(handle.config, load_outline(handle.config.settings), count)
    if shown.refusal and not shown.examples:
        raise TrainingError(shown.refusal)
    print(json.dumps(shown.model_dump(), indent=2) if as_json else shown.in_words())


def _print_ranking(handles: list[LocalHandle]) -> None:
    done = [handle.config.out for handle in handles if handle.exit_code == 0]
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
    handles = handles_of(arguments.job, arguments.out or Path("adapter"), arguments.start_from)
    with prepare():
        from .adapters import engine  # noqa: F401

    if arguments.preview:
        if len(handles) > 1:
            print("The preview is of the sweep's first job.", file=sys.stderr)
        _print_preview(handles[0], arguments.preview, arguments.json)
        return 0
    if arguments.estimate:
        _print_estimates(handles)
        return 0

    def stop(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        print("Saving checkpoints. The same command goes on from them.", flush=True)
        for handle in handles:
            handle.stop.set()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
    train(handles)
    _print_ranking(handles)
    return max(1 if handle.exit_code is None else handle.exit_code for handle in handles)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (TrainingError, UserError) as error:
        sys.exit(f"TrainingError: {'; '.join(str(error).splitlines())}")
