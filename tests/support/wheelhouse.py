"""A folder of wheels for the worker's installer, made on the spot.

uv is the real one. The others are empty, and lend the libraries of the tests' own environment.
"""

import sysconfig
import tomllib
import zipfile
from importlib import metadata
from pathlib import Path

import uv
from packaging.requirements import Requirement

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]


def write_wheel(folder, name, version, files=()):
    stem = f"{name.replace('-', '_')}-{version}"
    with zipfile.ZipFile(path := folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        info = f"{stem}.dist-info"
        contents = {
            **dict(files),
            f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
            f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        }
        contents[f"{info}/RECORD"] = "".join(f"{file},,\n" for file in [*contents, f"{info}/RECORD"])
        for file, content in contents.items():
            wheel.writestr(file, content)
    return path


def fill(folder, torch_builds):
    folder.mkdir()
    extras = PROJECT["optional-dependencies"]
    names = {
        Requirement(need).name for need in [*PROJECT["dependencies"], *extras["worker"], *extras["train"]]
    }
    for name in names - {"torch", "uv"}:
        lent = {"borrowed.pth": sysconfig.get_path("purelib")} if name == "celery" else {}
        write_wheel(folder, name, metadata.version(name), lent)
    for build in torch_builds:
        write_wheel(folder, "torch", f"2.13.0+{build}")
    version = metadata.version("uv")
    write_wheel(folder, "uv", version, {f"uv-{version}.data/scripts/uv": Path(uv.find_uv_bin()).read_bytes()})
    return folder
