"""Turning a job with a `sweep` into one job for each combination of values."""

import copy
import itertools
import json
import math
import re
import shlex
from collections import Counter
from collections.abc import Iterator
from typing import Any

from gpufleet.adapter_spec import AdapterSpec
from gpufleet.errors import InvalidField, InvalidInput
from gpufleet.units import MIB

MAX_JOBS = 1000
MAX_BYTES = 32 * MIB
_OF_THE_WHOLE_SWEEP = ("sweep", "early_stopping", "max_parallel", "goal")
_OF_A_DISTRIBUTION = {"distribution", "min", "max", "mu", "sigma", "q", "values", "probabilities"}
_REQUIRED = ("base_model", "dataset", "entry")
# Other settings are checked against these.
_SIZES = ("resources.gpus", "resources.nodes")
_SECTIONS = ("adapter", "ddp", "resources", "env")
_SWEPT_AS_THEY_ARE = ("priority", "time_limit", "retries")

Grid = dict[str, list[Any]]
Point = dict[str, Any]
_Job = dict[str, Any]


def checked(job: _Job) -> _Job:
    """Check and tidy a job's `sweep`. A required setting that only it gives takes its first value."""
    sweep = job["sweep"]
    if isinstance(sweep, dict):
        sweep = {key: _values_of(key, given) for key, given in sweep.items()}
        count = math.prod(map(len, sweep.values())) if sweep else 0
    elif isinstance(sweep, list) and all(isinstance(point, dict) and point for point in sweep):
        count = len(sweep)
    else:
        raise InvalidField(("sweep", "must be a grid such as {lr: [1e-4, 3e-4]}, or a list of settings"))
    if not 0 < count <= MAX_JOBS:
        raise InvalidField(("sweep", f"makes {count:,} jobs; give values that make 1 to {MAX_JOBS:,}"))
    try:
        text = json.dumps(sweep, allow_nan=False, ensure_ascii=False)
    except (ValueError, TypeError):
        raise InvalidField(("sweep", "has a value that is no text or finite number; quote it")) from None
    if re.search(r"\\u0000|[\ud800-\udfff]", text.replace("\\\\", "")):
        raise InvalidField(("sweep", "holds a NUL or a broken Unicode character; remove it"))
    repeated = len(str({**job, "sweep": None})) + max(len(str(point)) for point in _points(sweep))
    if count * repeated > MAX_BYTES:
        advice = "put long texts in a file under code"
        raise InvalidField(("sweep", f"makes over {MAX_BYTES // MIB} MiB of settings in all; {advice}"))
    job = copy.deepcopy({**job, "sweep": sweep})
    for key in dict.fromkeys(key for point in _points(sweep) for key in point):
        if not (_path(job, key) or any(f"{{{key}}}" in text.replace("${", "") for text in _texts(job))):
            advice = f"write {{{key}}} in command or env, with no $, or name a setting such as adapter.lr"
            raise InvalidField((f"sweep.{key!s:.60}", f"is used nowhere; {advice}"))
    for key, value in next(_points(sweep)).items():
        is_size = key in _SIZES and all(key in point for point in _points(sweep))
        if (path := _path(job, key)) and (is_size or path[-1] in _REQUIRED):
            _section(job, path).setdefault(path[-1], value)
    return job


def _values_of(key: object, given: Any) -> list[Any]:
    """Return a grid key's values: from a list, `{values: [...]}`, a range such as `0..3`, or a single one."""
    where = f"sweep.{key!a:.60}".replace("'", "")
    if isinstance(given, dict) and given.keys() in ({"values"}, {"value"}):
        given = given.get("values", [given.get("value")])
    elif isinstance(given, dict) and given and given.keys() <= _OF_A_DISTRIBUTION:
        raise InvalidField((where, "is a distribution, and a sweep draws nothing at random; list the values"))
    values = given if isinstance(given, list) else [given]
    if len(values) == 1 and (ends := re.fullmatch(r"(-?[0-9]{1,15})\.\.(-?[0-9]{1,15})", str(values[0]))):
        if not 0 <= int(ends[2]) - int(ends[1]) < MAX_JOBS:
            raise InvalidField((where, f"must run upwards, over {MAX_JOBS:,} values at most"))
        return list(range(int(ends[1]), int(ends[2]) + 1))
    return values


def typed_grid(lines: list[str], where: str) -> Grid:
    """Read `KEY=A,B` lines. The values may stand in brackets, as in a job file."""
    grid: Grid = {}
    for line in lines:
        key, equals, values = (part.strip() for part in line.partition("="))
        if not equals:
            raise InvalidInput((where, f"{line!r:.60} has no =; write NAME=value, value"))
        if key in grid:
            raise InvalidInput((where, f"{key:.60} stands twice; give all of its values at once"))
        if re.fullmatch(r"\[[^\[\]]*,[^\[\]]*\]", values):
            grid[key] = [one.strip(" '\"") for one in values[1:-1].strip().removesuffix(",").split(",")]
        else:
            grid[key] = line.partition("=")[2].split(",")
    return grid


def expand(job: _Job) -> Iterator[tuple[Point, _Job]]:
    """Yield each job with its own values, in which an uploaded file goes by its name if no other has it."""
    names = job.get("file_names", {})
    counts = Counter(names.values())
    names = {ref: name for ref, name in names.items() if counts[name] == 1}
    for point in _points(job["sweep"]):
        shown = {key: _by_name(value, names) for key, value in point.items()}
        one = copy.deepcopy({key: value for key, value in job.items() if key not in _OF_THE_WHOLE_SWEEP})
        if one.get("command"):
            one["command"] = filled_command(one["command"], point)
        if one.get("setup"):
            one["setup"] = filled_command(one["setup"], point)
        if "env" in one:
            one["env"] = {name: filled(value, point) for name, value in one["env"].items()}
        if "outputs" in one:
            one["outputs"] = [filled(pattern, point) for pattern in one["outputs"]]
        if name := one.get("name"):
            named = filled(name, shown)
            one["name"] = (named if named != name else f"{name} {label(shown)}")[:200]
        for key, value in point.items():
            if path := _path(job, key):
                _section(one, path)[path[-1]] = value
        yield shown, one


def _by_name(value: Any, names: dict[str, str]) -> Any:
    if isinstance(value, list):
        return [_by_name(one, names) for one in value]
    return names.get(value, value) if isinstance(value, str) else value


def filled_command(command: str | list[str], point: Point) -> str | list[str]:
    if not isinstance(command, str):
        return [filled(word, point) for word in command]
    is_shell = re.search(r"\b(ba|da|k|z)?sh\b", " ".join(interpreter_of(command) or ["sh"]))
    return _filled_for_sh(command, point) if is_shell else filled(command, point)


def interpreter_of(script: str) -> list[str]:
    """Return the program on a script's `#!` line, and its one argument if it has any; or nothing."""
    first_line = script.lstrip().partition("\n")[0]
    return first_line[2:].strip().split(maxsplit=1) if first_line.startswith("#!") else []


def label(point: Point) -> str:
    pairs = (f"{key.rpartition('.')[2]}={as_text(value):.40}" for key, value in point.items())
    return "".join(char if char.isprintable() else " " for char in " ".join(pairs))


def as_text(value: object) -> str:
    if isinstance(value, list):
        return ",".join(map(as_text, value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def _points(sweep: Grid | list[Point]) -> Iterator[Point]:
    if isinstance(sweep, list):
        return iter(sweep)
    return (dict(zip(sweep, values, strict=True)) for values in itertools.product(*sweep.values()))


def _path(job: _Job, key: str) -> list[str] | None:
    """Return the path of the setting that a key names. In an adapter job, `lr` is short for `adapter.lr`."""
    parts = str(key).split(".")
    if (len(parts) > 1 and parts[0] in (*_SECTIONS, *job.keys() & {"slurm"})) or key in _SWEPT_AS_THEY_ARE:
        return parts
    return ["adapter", key] if "adapter" in job and key in AdapterSpec.model_fields else None


def _section(job: _Job, path: list[str]) -> dict[str, Any]:
    section = job
    for name in path[:-1]:
        section[name] = section.get(name) or {}
        section = section[name]
        if not isinstance(section, dict):
            raise InvalidField((f"sweep.{'.'.join(path):.60}", f"{name} has no settings of its own"))
    return section


def _texts(job: _Job) -> list[str]:
    command, env = job.get("command"), job.get("env")
    words = command if isinstance(command, list) else [command]
    return [
        str(text) for text in (*words, job.get("setup"), *(env.values() if isinstance(env, dict) else ()))
    ]


def _placeholders(point: Point) -> str:
    return "|".join(re.escape(f"{{{key}}}") for key in point) or "(?!)"


def filled(text: str, point: Point) -> str:
    return re.sub(_placeholders(point), lambda found: as_text(point[found[0][1:-1]]), text)


def _filled_for_sh(script: str, point: Point) -> str:
    """Fill a script's placeholders so that each value stays one word, inside quotes or outside."""
    quote = ""

    def replace(found: re.Match[str]) -> str:
        nonlocal quote
        if found["place"]:
            text = as_text(point[found["place"][1:-1]])
            return text if text and shlex.quote(text) == text else f"{quote}{shlex.quote(text)}{quote}"
        if not (found["escape"] and quote != "'") and quote in ("", found["quote"]):
            quote = "" if quote else found["quote"] or ""
        return found[0]

    pattern = rf"""(?<!\$)(?P<place>{_placeholders(point)})|\\\\|(?P<escape>\\)?(?P<quote>['"])"""
    return re.sub(pattern, replace, script)
