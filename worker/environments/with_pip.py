"""Environments that pip builds, from a requirements file or a plain pyproject.toml."""

import os
import re
import shutil
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path

import gpufleet
from worker.environments import projects
from worker.environments.recipe import Recipe, digest_of, read_text, run

_INCLUDE = re.compile(r"(?:-r|-c|--requirement|--constraint)[\s=]*(\S+)")
_OPTION = re.compile(r"(?P<editable>-e|--editable)[\s=]*|(?:-f|--find-links)[\s=]*|[\w.\[\],-]+\s*@\s*")
_ARCHIVES = (".whl", ".tar.gz", ".zip")


def lines_of(text: str, folder: Path, seen: set[Path]) -> Iterator[tuple[Path, str]]:
    """Yield requirements and those of the files that they include, without comments or blanks."""
    for raw in re.sub(r"\\\r?\n", "", text).splitlines():
        if line := re.sub(r"(^|\s)#.*", "", raw).strip():
            # As pip does.
            line = re.sub(r"\$\{([A-Z0-9_]+)\}", lambda name: os.environ.get(name[1]) or name[0], line)
            yield folder, line
            included = _INCLUDE.fullmatch(line)
            if included and "://" not in included[1] and (path := folder / included[1]).resolve() not in seen:
                seen.add(path.resolve())
                yield from lines_of(read_text(path), path.parent, seen)


def parts_of(lines: Iterable[tuple[Path, str]], frozen: bool) -> tuple[list[str], bool]:
    """Return what requirements come to, local packages included, and whether the job's code must be kept."""
    parts, needs_source = [], False
    for folder, line in lines:
        parts.append(line)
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
            parts.append(str(local.resolve()) if in_place else digest_of(local))
            # The job's own copy of its code goes away with the job.
            needs_source |= editable and not in_place
    return parts, needs_source


def from_requirements(file: Path, frozen: bool, inherited: list[str]) -> Recipe:
    parts, needs_source = parts_of(lines_of(read_text(file), file.parent, {file.resolve()}), frozen)
    return Recipe(lambda prefix: _build(prefix, ["-r", str(file)], inherited, needs_source), parts)


def from_pyproject(file: Path, extras: list[str], inherited: list[str]) -> Recipe:
    """Make a recipe of the project's dependencies alone, if its code can run in place."""
    folder, settings = file.resolve().parent, projects.read(file)
    if projects.needs_building(settings, folder):
        wanted = f"[{','.join(extras)}]" if extras else ""
        return Recipe(
            lambda prefix: _build(prefix, [f"{folder}{wanted}"], inherited), [wanted, digest_of(folder)]
        )
    project = settings["project"]
    optional, needs, pending = project.get("optional-dependencies", {}), [], list(extras)
    for extra in pending:
        if extra not in optional:
            raise ValueError(f"it has no extra {extra}, only: {', '.join(optional) or 'none'}")
        for need in optional[extra]:
            own = re.fullmatch(rf"{re.escape(project.get('name', ''))}\s*\[(.*)\]", need)
            pending += [name for name in re.findall(r"[\w.-]+", own[1]) if name not in pending] if own else []
            needs += [] if own else [need]
    needs = sorted({*project.get("dependencies", []), *needs})
    return Recipe(lambda prefix: _build(prefix, ["--", *needs] if needs else [], inherited), needs, file)


def _build(prefix: Path, arguments: list[str], inherited: list[str], needs_source: bool = False) -> None:
    # Debian's Python has no ensurepip unless python3-venv is installed.
    run(sys.executable, "-m", "venv", *["--without-pip"] * (not find_spec("ensurepip")), prefix)
    has_own = any(prefix.glob("lib/*/site-packages/setuptools"))
    if has_own and any(Path(folder, "setuptools").exists() for folder in inherited):
        # Python 3.11 seeds an old one, which would hide the newer one that the worker's torch needs.
        run(*_pip(prefix), "uninstall", "--quiet", "--yes", "setuptools")
    inherit(prefix, inherited)
    install(prefix, arguments, needs_source)
    if not (inherited or (packages_in(prefix) / "gpufleet").exists()):
        (packages_in(prefix) / "gpufleet").symlink_to(Path(gpufleet.__file__).parent)


def _pip(prefix: Path) -> tuple[object, ...]:
    """Return the command of an environment's own pip, or else of the worker's, aimed at it."""
    python, own = prefix / "bin" / "python", prefix / "bin" / "pip"
    pip = (python, own) if own.exists() else (sys.executable, "-m", "pip", "--python", python)
    return *pip, "--disable-pip-version-check", "--no-input"


def install(prefix: Path, arguments: list[str], needs_source: bool, within: Path = Path()) -> None:
    """Run `pip install` in a subfolder of the job's code, or of a copy that lasts as long as `prefix`."""
    top = Path(shutil.copytree(".", prefix / "source", symlinks=True)) if needs_source else Path()
    if arguments:
        run(*_pip(prefix), "install", *arguments, cwd=top / within)


def packages_in(prefix: Path) -> Path:
    return Path(sysconfig.get_path("purelib", "venv", {"base": str(prefix)}))


def inherit(prefix: Path, folders: list[str]) -> None:
    """Put the worker's own packages behind those of an environment."""
    if folders and not packages_in(prefix).is_dir():
        version = sysconfig.get_python_version()
        sys.exit(f"Error: to build on the worker's packages it needs Python {version}; ask for that one")
    if folders:
        lines = [f"import site; site.addsitedir({path!r})\n" for path in folders]
        (packages_in(prefix) / "~gpufleet-inherited.pth").write_text("".join(lines))
