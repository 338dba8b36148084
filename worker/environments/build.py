"""Build a virtual environment from a requirements file or a pyproject.toml, unless this host has it.

A program of its own, on the standard library alone. It runs as the job's account, in the job's folder, and
what it prints is the set-up log.
"""

import fcntl
import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import time
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

_INCLUDE = re.compile(r"(?:-r|-c|--requirement|--constraint)[\s=]*(\S+)")
_OPTION = re.compile(r"(?P<editable>-e|--editable)[\s=]*|(?:-f|--find-links)[\s=]*|[\w.\[\],-]+\s*@\s*")
_ARCHIVES = (".whl", ".tar.gz", ".zip")
_NOT_SOURCE = re.compile(r"^build/|(^|/)(\.git|__pycache__|[^/]*\.egg-info)/")


@dataclass
class Recipe:
    arguments: list[str]
    """For `pip install`."""
    parts: list[str] = field(default_factory=list)
    """All that the result depends on."""
    needs_source: bool = False
    python_path: list[str] = field(default_factory=list)


def read_text(path: Path) -> str:
    """Read a file as UTF-8, or as the UTF-16 that PowerShell's `pip freeze >` writes."""
    raw = path.read_bytes()
    return raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", "replace")


def lines_of(path: Path, seen: set[Path]) -> Iterator[tuple[Path, str]]:
    """Yield a requirements file's lines and those of the files it includes, without comments or blanks."""
    seen.add(path.resolve())
    for raw in re.sub(r"\\\r?\n", "", read_text(path)).splitlines():
        if line := re.sub(r"(^|\s)#.*", "", raw).strip():
            line = re.sub(
                r"\$\{([A-Z0-9_]+)\}", lambda name: os.environ.get(name[1]) or name[0], line
            )  # As pip does.
            yield path.parent, line
            included = _INCLUDE.fullmatch(line)
            if included and "://" not in included[1] and (path.parent / included[1]).resolve() not in seen:
                yield from lines_of(path.parent / included[1], seen)


def digest_of(path: Path) -> str:
    digest = hashlib.sha256()
    for file in [path] if path.is_file() else sorted(path.rglob("*")):
        name = file.relative_to(path).as_posix()
        if file.is_file() and not _NOT_SOURCE.search(name):
            with file.open("rb") as opened:
                digest.update(ascii(name).encode() + hashlib.file_digest(opened, "sha256").digest())
    return digest.hexdigest()


def from_requirements(file: Path, frozen: bool) -> Recipe:
    recipe = Recipe(["-r", str(file)])
    for folder, line in lines_of(file, set()):
        recipe.parts.append(line)
        option = _OPTION.match(line)
        named = re.split(r"[\[;]", line[option.end() if option else 0 :])[0].strip()
        named = re.sub("^file:(//)?", "", named)
        if "://" in named or not (
            option or named.startswith(".") or "/" in named or named.endswith(_ARCHIVES)
        ):
            continue
        if local := next((path for path in (Path(named), folder / named) if path.exists()), None):
            editable = bool(option and option["editable"])
            in_place = editable and (local.is_absolute() or not frozen)
            recipe.parts.append(str(local.resolve()) if in_place else digest_of(local))
            # The job's own copy of its code goes away with the job.
            recipe.needs_source |= editable and not in_place
    return recipe


def from_pyproject(file: Path, extras: list[str]) -> Recipe:
    """Make a recipe of the project's dependencies alone, if listed, so editing code needs no new build."""
    project, folder = tomllib.loads(read_text(file)).get("project"), file.resolve().parent
    if project is None or {"dependencies", "optional-dependencies"} & set(project.get("dynamic", ())):
        wanted = f"[{','.join(extras)}]" if extras else ""
        return Recipe([f"{folder}{wanted}"], [wanted, digest_of(folder)])
    optional, needs, pending = project.get("optional-dependencies", {}), [], list(extras)
    for extra in pending:
        if extra not in optional:
            raise ValueError(f"it has no extra {extra}, only: {', '.join(optional) or 'none'}")
        for need in optional[extra]:
            own = re.fullmatch(rf"{re.escape(project.get('name', ''))}\s*\[(.*)\]", need)
            pending += [name for name in re.findall(r"[\w.-]+", own[1]) if name not in pending] if own else []
            needs += [] if own else [need]
    needs = sorted({*project.get("dependencies", []), *needs})
    paths = [str(path) for path in (folder / "src", folder) if path.is_dir()]
    return Recipe(["--", *needs] if needs else [], needs, python_path=paths)


def run(*argv: object, cwd: Path | None = None) -> None:
    print("$", shlex.join(map(str, argv)), flush=True)
    if code := subprocess.call(list(map(str, argv)), cwd=cwd):
        sys.exit(code)


def build(prefix: Path, recipe: Recipe, request: dict[str, Any]) -> None:
    shutil.rmtree(prefix, ignore_errors=True)
    try:
        run(sys.executable, "-m", "venv", prefix)
        packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(prefix)}))
        pip = (prefix / "bin" / "python", "-P", "-m", "pip", "--disable-pip-version-check", "--no-input")
        if (packages / "setuptools").exists() and any(
            Path(p, "setuptools").exists() for p in request["inherit"]
        ):
            # Python 3.11 seeds an old one, which would hide the newer one that the worker's torch needs.
            run(*pip, "uninstall", "--quiet", "--yes", "setuptools")
        lines = [f"import site; site.addsitedir({path!r})\n" for path in request["inherit"]]
        (packages / "~gpufleet-inherited.pth").write_text("".join(lines))
        source = shutil.copytree(".", prefix / "source", symlinks=True) if recipe.needs_source else None
        if recipe.arguments:
            run(*pip, "install", *recipe.arguments, cwd=source)
        if not (request["inherit"] or (packages / "gpufleet").exists()):
            (packages / "gpufleet").symlink_to(request["gpufleet"])  # For `gpufleet.report`.
        os.sync()
        (prefix / "ready").touch()
    finally:
        if not (prefix / "ready").exists():
            shutil.rmtree(prefix, ignore_errors=True)


def main(request: dict[str, Any]) -> None:
    file = Path(request["file"])
    try:
        if request["is_pyproject"]:
            recipe = from_pyproject(file, request["extras"])
        else:
            recipe = from_requirements(file, request["frozen"])
    except (OSError, ValueError, TypeError, AttributeError) as error:
        sys.exit(f"Error: can't use {file}: {error}")
    sources = {name: value for name, value in os.environ.items() if name.startswith("PIP_")}
    parts = [sys.version, sys.base_prefix, request["inherit"], sorted(sources.items()), recipe.parts]
    prefix = Path(request["cache"], hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16])
    began_s, built = time.monotonic(), False
    with open(prefix.with_suffix(".lock"), "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print(f"Another job has environment {prefix.name} in hand; waiting for it.", flush=True)
            fcntl.flock(lock, fcntl.LOCK_EX)
        if built := not (prefix / "ready").exists():
            print(f"Building environment {prefix.name} from {file}.", flush=True)
            build(prefix, recipe, request)
        (prefix / "ready").touch()
    took = f"Built environment {prefix.name} in {time.monotonic() - began_s:.0f} s."
    said = took if built else f"Using environment {prefix.name}, which this node has built already."
    print(said, flush=True)
    result = {"prefix": str(prefix), "python_path": recipe.python_path, "said": said}
    Path(request["result"]).write_text(json.dumps(result))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
