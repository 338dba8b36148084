"""The simulator's command line."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..model import Settings
from ..policies import POLICIES
from .pack import allocated_share, pack
from .predict import PREDICTORS, accuracy, predict
from .replay import FIFO, replay
from .tables import FileProblem, write_rows
from .traces import read_jobs, read_nodes

Summary = dict[str, str]


def main(arguments: Sequence[str]) -> int:
    args = _parser().parse_args(arguments)
    try:
        _check_out(args.out, [args.jobs, getattr(args, "nodes", args.jobs)])
        summary = {"policy": args.policy, **args.run(args)}
    except FileProblem as problem:
        print(f"error: {problem}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    width = max(map(len, summary))
    print("\n".join(f"{name:<{width}}  {value}" for name, value in summary.items()))
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="gpufleet sim", description="Run the planner on a trace, with no server."
    )
    commands = parser.add_subparsers(required=True, metavar="pack|predict|replay")
    default = Settings().policy
    for name, run, policies, policy, purpose in (
        ("pack", _pack, [*POLICIES], default, "place jobs in file order; none ever leaves"),
        (
            "predict",
            _predict,
            [*PREDICTORS],
            "history",
            "estimate each run time from what was known at submit",
        ),
        ("replay", _replay, [*POLICIES, FIFO], default, "run the whole queue, without preemption"),
    ):
        command = commands.add_parser(name, help=purpose, description=f"{purpose.capitalize()}.")
        if name != "predict":
            command.add_argument("--nodes", type=Path, required=True, metavar="FILE", help="nodes, as CSV")
        command.add_argument(
            "--jobs", type=Path, required=True, metavar="FILE", help="jobs, as CSV or from sacct --parsable2"
        )
        command.add_argument(
            "--out", type=Path, required=True, metavar="FILE", help="where to write a row per job"
        )
        command.add_argument(
            "--policy", type=_policy_name, choices=policies, default=policy, help=f"default: {policy}"
        )
        if name == "replay":
            command.add_argument(
                "--quotes",
                type=int,
                default=500,
                metavar="N",
                help="forecast about N waiting jobs (default: 500)",
            )
        command.set_defaults(run=run)
    return parser


def _policy_name(text: str) -> str:
    return text.lower().replace("_", "-")


def _check_out(out: Path, inputs: list[Path]) -> None:
    """Refuse an unusable `--out` before the run, which can take minutes."""
    if out.resolve() in [path.resolve() for path in inputs]:
        raise FileProblem(f"--out would overwrite the input {out}; name another file")
    if out.is_dir() or not out.parent.is_dir():
        raise FileProblem(f"can't write {out}; name a file in a folder that exists")


def _pack(args: argparse.Namespace) -> Summary:
    nodes, jobs = read_nodes(args.nodes), read_jobs(args.jobs, timed=False)
    places = pack(nodes, jobs, args.policy)
    rows = [
        (
            job.id,
            "|".join(held.node for held in place),
            "|".join(str(u.index) for held in place for u in held.cards),
        )
        for job, place in zip(jobs, places, strict=True)
    ]
    write_rows(args.out, ("id", "node", "gpus"), rows)
    placed = sum(map(bool, places))
    return {
        "nodes": f"{len(nodes):,}",
        "cards": f"{sum(len(node.cards) for node in nodes):,}",
        "jobs placed": f"{placed:,}",
        "jobs turned away": f"{len(jobs) - placed:,}",
        "card share allocated": f"{allocated_share(nodes, places):.2%}",
    }


def _predict(args: argparse.Namespace) -> Summary:
    jobs = read_jobs(args.jobs, timed=True)
    estimates = predict(jobs, args.policy)
    rows = [
        (job.id, _seconds(guess.p50_s if guess else None), _seconds(guess.p90_s if guess else None))
        for job, guess in zip(jobs, estimates, strict=True)
    ]
    write_rows(args.out, ("id", "p50_s", "p90_s"), rows)
    summary = {"jobs": f"{len(jobs):,}", "with an estimate": f"{sum(map(bool, estimates)):,}"}
    if scores := accuracy(jobs, estimates):
        summary["within 2x of p50"] = f"{scores.within_2x:.1%}"
        summary["under p90"] = f"{scores.under_p90:.1%}"
        summary["pinball loss of log p90"] = f"{scores.pinball:.3f}"
    return summary


def _replay(args: argparse.Namespace) -> Summary:
    nodes, jobs = read_nodes(args.nodes), read_jobs(args.jobs, timed=True)
    pairs = list(zip(jobs, replay(nodes, jobs, args.policy, max(args.quotes, 0)), strict=True))
    rows = [
        (job.id, _seconds(got.start_s), "|".join(got.nodes), _seconds(got.predicted_start_s))
        for job, got in pairs
    ]
    write_rows(args.out, ("id", "start_s", "nodes", "predicted_start_s"), rows)
    waits = [got.start_s - job.submit_s for job, got in pairs if got.start_s is not None]
    errors = [
        abs(got.start_s - got.predicted_start_s)
        for job, got in pairs
        if got.start_s is not None and got.start_s > job.submit_s and got.predicted_start_s is not None
    ]
    summary = {
        "jobs started": f"{len(waits):,} of {len(jobs):,}",
        "jobs that waited": f"{sum(map(bool, waits)):,}",
    }
    if misfits := [f"job {job.id}: {got.misfit}" for job, got in pairs if got.misfit]:
        summary["could never fit"] = f"{len(misfits):,} ({misfits[0]})"
    if endless := sum(job.duration_s is None for job in jobs):
        summary["without a duration"] = f"{endless:,} (they never end)"
    if waits:
        summary["mean wait"] = _span(float(np.mean(waits)))
        summary["p90 wait"] = _span(float(np.quantile(waits, 0.9)))
        summary["longest wait"] = _span(max(waits))
    if errors:
        summary["median error of quoted start"] = (
            f"{_span(float(np.median(errors)))} ({len(errors):,} quoted)"
        )
    return summary


def _seconds(seconds: float | None) -> str:
    """Format a time in full: a rounded start could fall before the end of the job that it follows."""
    return "" if seconds is None else repr(float(seconds)).removesuffix(".0")


def _span(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 3600 else f"{seconds / 3600:.2f} h"
