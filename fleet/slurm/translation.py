"""Making a job of a batch script. Each option takes effect, is refused, or is named in a remark."""

import re
from collections.abc import Mapping, Sequence
from datetime import tzinfo
from typing import Any

from fleet.accounts.models import User
from fleet.cluster import to_scheduler
from fleet.cluster.node_cache import load_fleet
from fleet.slurm import places, resources, waiting
from gpufleet.errors import UserError
from gpufleet.slurm import options as slurm_options
from gpufleet.slurm import script as slurm_script
from gpufleet.slurm import values
from gpufleet.slurm.options import Options

_READ = {
    *(*resources.OPTIONS, *places.OPTIONS, "account", "array", "begin", "chdir", "dependency", "error"),
    *("export", "input", "job-name", "mail-type", "nice", "open-mode", "output", "requeue", "no-requeue"),
    *("signal", "time", "comment"),
}
_OF_THE_COMMAND_LINE = {"parsable", "quiet", "test-only", "verbose", "wait", "wrap"}
_REFUSED = {
    "container": "a batch script runs on the host; give --environment, or use `gpufleet run`",
    "export-file": "list the variables with --export",
    "hold": "submit it with --begin, and later `gpufleet edit JOB start_at=`",
    "nodefile": "list the nodes with --nodelist",
}
_INSTEAD = {
    "exclusive": " It gets only the CPUs and cards that it asks for, so ask for all that it needs.",
    "mail-user": " Notifications go to the destinations of your account.",
    "priority": " Give --nice, or --set priority=N.",
    "qos": " Give --set priority=N to go ahead of your other jobs.",
}
_MAIL = {"BEGIN": ["started"], "END": ["succeeded", "failed", "cancelled"], "FAIL": ["failed"], "NONE": []}
_MAIL["ALL"] = _MAIL["BEGIN"] + _MAIL["END"]


def translate(
    user: User,
    text: str,
    zone: tzinfo,
    file_name: str = "sbatch",
    words: Sequence[str] = (),
    arguments: Sequence[str] = (),
    variables: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """Return a job's keys, without its code. `words` are options that override the script's own."""
    given, stray = slurm_options.parse(words, slurm_options.SBATCH)
    if stray:
        raise UserError(f"{stray[0]!r:.60} is no option; give the script's own arguments apart")
    text = text.removeprefix("\ufeff").replace("\r\n", "\n")
    script = slurm_script.read(text, given)
    options = script.options
    for name in sorted(options.keys() & _REFUSED):
        raise UserError(f"--{name} can't be honoured: {_REFUSED[name]}")
    if len(listed := values.hosts(options.get("nodelist", ""))) > 1 and "nodes" not in options:
        options["nodes"] = str(len(listed))
    shape, name = resources.shape_of(options), options.get("job-name") or file_name
    nodes = to_scheduler.nodes_of(load_fleet()) if options.keys() & places.OPTIONS else ()
    remarks = [*script.remarks, *shape.remarks, *places.narrow(shape.resources, options, nodes)]
    slurm = {
        "job_name": name,
        "arguments": list(arguments),
        "comment": options.get("comment", "")[:200] or None,
        **shape.slurm,
        **_files_and_signal(options),
    }
    job = {
        "name": name,
        "project": options.get("account"),
        "command": text if text.startswith("#!") else f"#!/bin/bash\n{text}",
        "resources": shape.resources,
        "env": _variables(options, variables or {}) or None,
        "time_limit": f"{limit}m" if (limit := values.minutes(options.get("time", "0"))) else None,
        "preemptible": "requeue" in options or None,
        "start_at": waiting.begin(options["begin"], zone).isoformat() if "begin" in options else None,
        **(waiting.dependencies(options["dependency"], user, name) if options.get("dependency") else {}),
        **_folder(options, slurm),
        **_priority(options, user),
        **_mail(options, remarks),
        **_array(options, shape.variables),
    }
    for variable, option in {"SLURM_JOB_ACCOUNT": "account", "SLURM_JOB_PARTITION": "partition"}.items():
        shape.variables |= {variable: options[option].partition(",")[0]} if option in options else {}
    slurm |= {
        "variables": shape.variables,
        "remarks": [*remarks, *_unheeded(options, text), *_unset(text, job)][:100],
    }
    return job | {"slurm": slurm}


def _files_and_signal(options: Options) -> dict[str, Any]:
    if (mode := options.get("open-mode", "truncate"))[:1] not in ("a", "t"):
        raise values.refusal("open-mode", mode, "must be append or truncate")
    found: dict[str, Any] = {name: options.get(name) for name in ("output", "error", "input")}
    if "signal" in options:
        name, before_s, to_script = values.warning_signal(options["signal"])
        found["signal"] = {"name": name, "before_s": before_s, "to_script": to_script}
    return found | {
        "append": mode.startswith("a") or None,
        "may_requeue": False if "no-requeue" in options else None,
    }


def _variables(options: Options, known: Mapping[str, str]) -> dict[str, str]:
    listed = (one.partition("=") for one in options.get("export", "").split(","))
    return {**known, **{name: value for name, has_value, value in listed if has_value}}


def _folder(options: Options, slurm: dict[str, Any]) -> dict[str, Any]:
    """Run in place if --chdir is absolute, as the hosts must then have that folder."""
    if (chdir := options.get("chdir", ".")).startswith("/"):
        return {"workdir": chdir}
    if ".." in chdir.split("/"):
        raise values.refusal("chdir", chdir, "leads out of the folder that is sent; submit from above it")
    slurm["chdir"] = None if chdir in ("", ".", "./") else chdir
    return {"resume_workdir": True}


def _priority(options: Options, user: User) -> dict[str, int]:
    if "nice" not in options:
        return {}
    if not re.fullmatch("-?[0-9]{1,10}", nice := options["nice"] or "100"):
        raise values.refusal("nice", nice, "must be a whole number")
    points = -(-abs(int(nice)) // 100) * (1 if int(nice) > 0 else -1)
    return {"priority": max(0, min(100, min(50, user.highest_priority) - points))}


def _mail(options: Options, remarks: list[str]) -> dict[str, list[str]]:
    if "mail-type" not in options:
        return {}
    kinds = options["mail-type"].upper().split(",")
    remarks += [f"--mail-type={kind:.40} has no effect." for kind in kinds if kind not in _MAIL]
    return {"notify_on": sorted({event for kind in kinds for event in _MAIL.get(kind, ())})}


def _array(options: Options, variables: dict[str, str]) -> dict[str, Any]:
    if "array" not in options:
        return {}
    indices, at_once = values.array(options["array"])
    step = re.fullmatch("[0-9]+-[0-9]+:([0-9]+)(%.*)?", options["array"])
    facts = {"COUNT": len(indices), "MIN": indices[0], "MAX": indices[-1], "STEP": step[1] if step else 1}
    variables |= {f"SLURM_ARRAY_TASK_{name}": str(value) for name, value in facts.items()}
    return {"sweep": {"slurm.array_task": indices}, "max_parallel": at_once}


def _unheeded(options: Options, text: str) -> list[str]:
    others = {name: value for name, value in options.items() if name not in _READ | _OF_THE_COMMAND_LINE}
    remarks = [
        f"--{name}{'=' * bool(value)}{value:.60} has no effect.{_INSTEAD.get(name, '')}"
        for name, value in others.items()
    ]
    if "signal" in options and not values.minutes(options.get("time", "0")):
        remarks.append("--signal has no effect without a time limit.")
    if re.search(r"(?m)^[ \t]*(module|ml) ", text):
        remarks.append(
            "Its `module` lines work only on a node that has modules. --environment names software."
        )
    return remarks


def _unset(text: str, job: dict[str, Any]) -> list[str]:
    """Name the variables for folders that a cluster sets for its users, if the script counts on them."""
    read = set(re.findall(r"\$\{?([A-Z_]*SCRATCH[A-Z_]*|WORK|PROJECT|STORE|DATA)\b(?!:?[-=])", text))
    unset = sorted(name for name in read - set(job["env"] or ()) if not re.search(rf"\b{name}=", text))
    return [
        f"It reads ${name:.60}, which gpufleet does not set. Give --export=ALL,{name:.60}=PATH."
        for name in unset
    ]
