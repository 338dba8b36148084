"""Wheels of the code that this server runs, packed from its installed files or its checkout."""

import base64
import hashlib
import io
import re
import tomllib
import zipfile
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import gpufleet

_ROOT = Path(gpufleet.__file__).parents[1]
_PACKAGES = ("gpufleet", "scheduler", "fleet", "worker", "trainer", "hydra_plugins/gpufleet_launcher")
_HOOKS = ("_gpufleet_import_order.py", "_gpufleet_import_order.pth")
_WHEEL = b"Wheel-Version: 1.0\nGenerator: gpufleet\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


@dataclass(frozen=True)
class Wheel:
    file_name: str
    content: bytes
    build: str
    """A digest of its code, which tells two states of one version apart. A worker reports its own."""


@cache
def of_gpufleet() -> Wheel:
    places = {name: _ROOT / name for name in _PACKAGES}
    # An install puts these hooks beside the packages. A checkout has them elsewhere.
    if not (_ROOT / _HOOKS[0]).exists():
        settings = tomllib.loads((_ROOT / "pyproject.toml").read_text())
        moved = settings["tool"]["hatch"]["build"]["targets"]["wheel"]["force-include"]
        places |= {name: _ROOT / source for source, name in moved.items()}
        about = _described_by(settings["project"])
    else:
        places |= {name: _ROOT / name for name in _HOOKS}
        about = _described_in(metadata.distribution("gpufleet"))
    return _pack("gpufleet", gpufleet.__version__, places, about)


@cache
def of_pip() -> Wheel:
    """Pack pip, with which a host that has none fetches its first package."""
    pip = metadata.distribution("pip")
    return _pack("pip", pip.version, {"pip": Path(str(pip.locate_file("pip")))}, _described_in(pip))


def _described_in(installed: metadata.Distribution) -> dict[str, str]:
    return {name: installed.read_text(name) or "" for name in ("METADATA", "entry_points.txt")}


def _described_by(project: dict[str, Any]) -> dict[str, str]:
    """Describe a checkout by its pyproject.toml, which a pull may have changed since it was installed."""
    fields = ["Metadata-Version: 2.1", "Name: gpufleet", f"Version: {gpufleet.__version__}"]
    fields += [f"Requires-Python: {project['requires-python']}"]
    fields += [f"Requires-Dist: {need}" for need in project["dependencies"]]
    for extra, needs in project["optional-dependencies"].items():
        fields.append(f"Provides-Extra: {extra}")
        for need, _, marker in (need.partition(";") for need in needs):
            fields.append(f"Requires-Dist: {need}; {f'({marker}) and ' * bool(marker)}extra == '{extra}'")
    groups = {"console_scripts": project["scripts"], **project["entry-points"]}
    entries = [
        f"[{group}]\n" + "".join(f"{name} = {target}\n" for name, target in named.items())
        for group, named in groups.items()
    ]
    return {"METADATA": "\n".join(fields) + "\n", "entry_points.txt": "\n".join(entries)}


def _pack(project: str, version: str, places: dict[str, Path], about: dict[str, str]) -> Wheel:
    """Make a wheel. `places` gives, by path in the wheel, the file or folder that goes there."""
    # A file that two places hold goes where the later one says, as in a wheel that is built.
    names = {
        path: str(name / path.relative_to(place))
        for name, place in places.items()
        for path in (place, *place.rglob("*"))
        if path.is_file()
    }
    paths = {name: path for path, name in names.items()}
    files = {
        name: paths[name].read_bytes() for name in sorted(paths) if not re.search(r"/(\.|__pycache__)", name)
    }
    build = hashlib.sha256(_record(files).encode()).hexdigest()[:12]
    info = f"{project}-{version}.dist-info"
    files |= {f"{info}/{name}": text.encode() for name, text in (about | {"BUILD": build}).items()}
    files[f"{info}/WHEEL"] = _WHEEL
    files[f"{info}/RECORD"] = f"{_record(files)}{info}/RECORD,,\n".encode()
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, data in files.items():
            entry = zipfile.ZipInfo(name)
            is_program = name in paths and paths[name].stat().st_mode & 0o100
            entry.external_attr = (0o100755 if is_program else 0o100644) << 16
            archive.writestr(entry, data, zipfile.ZIP_DEFLATED, 1)
    return Wheel(f"{project}-{version}-py3-none-any.whl", content.getvalue(), build)


def _record(files: dict[str, bytes]) -> str:
    def digest(data: bytes) -> str:
        return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()

    return "".join(f"{name},sha256={digest(data)},{len(data)}\n" for name, data in files.items())
