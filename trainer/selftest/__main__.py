"""Runs the checks and prints their report. They run in child processes, so a crash fails only one."""

import argparse
import importlib.util
import json
import signal
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any

from gpufleet.selftest_checks import CHECKS, named_by

from .children import Children, NoAnswer
from .report import ACROSS_DEVICES, Check, Report, versions

LIMIT_S = 290
_ACROSS_DEVICES_S = 45


def selftest(names: list[str], folder: Path, limit_s: float = LIMIT_S) -> Report:
    """Run the named checks on every card at once, or on the CPU, with their files in `folder`."""
    began_s, report = time.monotonic(), Report(versions=versions())
    if not importlib.util.find_spec("torch"):
        remedy = 'Add the node again without --torch none, or in a clone run: pip install ".[train]"'
        report.checks.append(Check("torch", "failed", f"torch is not installed. {remedy}", "this host"))
        return report
    on_each = [name for name in names if name not in ACROSS_DEVICES]
    deadline_s = began_s + limit_s - _ACROSS_DEVICES_S * (len(names) - len(on_each))
    with ThreadPoolExecutor(64) as pool, Children(folder) as children:
        try:
            found = next(children.answers("discovery", [], deadline_s))
        except NoAnswer as error:
            report.checks.append(Check("torch", "failed", f"Looking for cards {error}", "this host"))
            return report
        cards, report.versions = found["cards"], report.versions | found["versions"]
        if found["problem"]:
            report.checks.append(Check("torch", "failed", found["problem"], "this host"))
        listed = (f"{count} x {name}" if count > 1 else name for name, count in Counter(cards).items())
        report.device = ", ".join(listed) or found["cpu"]
        devices = [f"cuda:{index}" for index in range(len(cards))] or ["cpu"]
        for answers in pool.map(lambda one: _run(children, "on_device", one, on_each, deadline_s), devices):
            report.speeds += [answer.pop("speed") for answer in answers if "speed" in answer]
            report.checks += [Check(**answer) for answer in answers]
        for name in names[len(on_each) :]:
            deadline_s += _ACROSS_DEVICES_S
            answers = _run(children, name, ",".join(devices), [name], deadline_s)
            report.checks += [Check(**answer) for answer in answers]
    report.seconds = round(time.monotonic() - began_s, 1)
    return report


def _run(children: Children, module: str, device: str, names: list[str], deadline_s: float) -> list[Any]:
    """Return an answer for each check. After one that ends its process, the rest get a new process."""
    answers: list[dict[str, Any]] = []

    def add(result: str, detail: str, **more: Any) -> None:
        name = names[len(answers)]
        answers.append({"name": name, "result": result, "detail": detail, "device": device, **more})
        print(f"{device} {name}: {result}", file=sys.stderr, flush=True)

    while len(answers) < len(names):
        if answers and (answers[0]["name"], answers[0]["result"]) == ("torch", "failed"):
            add("skipped", "torch can't compute on this device.")
        elif answers and answers[-1]["result"] != "passed" and time.monotonic() >= deadline_s:
            add("skipped", "No time was left. Run it with --only.")
        else:
            try:
                for answer in children.answers(module, [device, *names[len(answers) :]], deadline_s):
                    add(**answer)
                    # A failed call can leave CUDA unusable for the rest of the process.
                    if len(answers) == len(names) or (answer["result"] == "failed" and device != "cpu"):
                        break
            except NoAnswer as error:
                add("failed", f"Its process {error}")
    return answers


def _names(text: str) -> list[str]:
    try:
        return named_by(text.split(","))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="gpufleet selftest",
        description="Prove training on each of this host's cards, or on its CPU. It needs no server or "
        "network, and ends within 5 minutes. CUDA_VISIBLE_DEVICES chooses the cards, which should be idle.",
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--report", type=Path, metavar="FILE", help="also write the JSON to this file")
    parser.add_argument("--only", type=_names, metavar="NAME,...", help=f"run some of: {', '.join(CHECKS)}")
    arguments = parser.parse_args()
    if arguments.report and (arguments.report.is_dir() or not arguments.report.parent.is_dir()):
        parser.error(f"--report: can't write {arguments.report}. Name a file in a folder that exists.")
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    with tempfile.TemporaryDirectory(prefix="gpufleet-selftest-") as folder:
        report = selftest(arguments.only or list(CHECKS), Path(folder))
    as_json = json.dumps(asdict(report), indent=2)
    print(as_json if arguments.json else report.in_words())
    if arguments.report:
        arguments.report.write_text(as_json)
    return 1 if report.failed else 0


if __name__ == "__main__":
    sys.exit(main())
