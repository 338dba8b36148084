"""Building a release with uv: the server's wheel, its dependencies, and the torch that fits."""

import os
import re
import shutil
import ssl
import subprocess
import sys
import tempfile
import zipfile
from dataclasses import dataclass, field
from pathlib import Path

from gpufleet.errors import UserError
from worker.install import cards
from worker.install.layout import Installation, python_of

AUTO, AS_FOUND, NO_TORCH = "auto", "default", "none"
# uv takes one that the host has, or else downloads one.
PYTHON_FOR_OLD_HOSTS = ">=3.11,<3.14"
_TESTED_VERSIONS = "fleet/requirements.txt"
# What torch brings with it. These change with its build.
_OF_TORCH = re.compile(r"torch|(pytorch-)?triton|cuda-.*|nvidia-.*")


@dataclass
class Options:
    """What is installed, and from where. An upgrade uses the same."""

    torch: str = AUTO
    index_url: str = ""
    torch_index_url: str = ""
    wheels: str = ""
    python: str = ""
    packages: list[str] = field(default_factory=list)
    notebook: bool = True
    upgrades: bool = True
    variables: dict[str, str] = field(default_factory=dict)
    """The settings of proxies, uv and pip in the installer's shell, which a systemd unit doesn't have."""


def build(installation: Installation, release: Path, wheel: Path, pip_wheel: Path, options: Options) -> None:
    """Make the environment `release`. If that fails, nothing of it is left."""
    # Jobs may run as other accounts.
    os.umask(0o022)
    try:
        _Builder(installation, release, options).build(wheel, pip_wheel)
    except BaseException:
        shutil.rmtree(release, ignore_errors=True)
        raise


class _Builder:
    def __init__(self, installation: Installation, release: Path, options: Options) -> None:
        self.installation, self.release, self.options = installation, release, options
        self.uv = installation.folder / "uv"
        self.env = {"UV_SYSTEM_CERTS": "1", "UV_CACHE_DIR": str(installation.folder / "cache")}
        # The jobs' account can't write bytecode there, and would compile torch at every start.
        self.env["UV_COMPILE_BYTECODE"] = "1"
        if authorities := ssl.get_default_verify_paths().cafile:
            self.env["PIP_CERT"] = authorities
        self.env |= {**os.environ, **options.variables}
        self.env["UV_PYTHON_INSTALL_DIR"] = str(installation.folder / "python")
        # An address may hold a password, so it stays out of the command lines.
        if options.index_url:
            self.env |= {"UV_DEFAULT_INDEX": options.index_url, "PIP_INDEX_URL": options.index_url}
        self.sources = [f"--find-links={options.wheels}"] * bool(options.wheels)
        self.sources += ["--no-index"] * bool(options.wheels and not options.index_url)

    def build(self, wheel: Path, pip_wheel: Path) -> None:
        options = self.options
        extras = ["worker", *["train"] * (options.torch != NO_TORCH), *["notebook"] * options.notebook]
        build = self._choose_build()
        if not self.uv.exists():
            self._fetch_uv(pip_wheel)
        self._make_environment()
        preferred, added = self._preferred_versions(wheel), self._added_by_hand()
        arguments, torch = self._ask_for_torch(build, preferred) if build else ([], "")
        arguments += self.sources
        # Jobs' set-up lines use the worker's pip.
        wheels = [f"gpufleet[{','.join(extras)}] @ {wheel.as_uri()}", f"pip @ {pip_wheel.as_uri()}"]
        advice = "For a mirror give --index-url and --torch-index-url; without a network, --wheels."
        needs = [*wheels, torch, *options.packages, *added]
        lock = self._resolve(needs, preferred, arguments, {}, f"Some packages could not be found. {advice}")
        self._run(
            [self.uv, "pip", "install", "--python", python_of(self.release), *arguments, "-r", lock],
            "The worker's packages could not be installed.",
        )
        # An address in them may hold a password, and jobs can read this folder.
        for scratch in (lock, self.release / "wanted.txt"):
            scratch.unlink()
        own = sorted(set(self._packages_in(self.release)) - set(map(_name_of, added)))
        (self.release / "installed.txt").write_text("\n".join(own) + "\n")
        os.sync()

    def _choose_build(self) -> str:
        """Return the name of torch's build, or "" if no particular one is wanted."""
        if self.options.torch != AUTO:
            return "" if self.options.torch in (NO_TORCH, AS_FOUND) else self.options.torch
        name, why = cards.fitting_build()
        _say(f"The build of torch that fits is {name}, as {why}.")
        return name

    def _ask_for_torch(self, build: str, preferred: str) -> tuple[list[str], str]:
        """Return the arguments that let uv find a build of torch, and the requirement for it."""
        options = self.options
        if options.torch_index_url:
            index = options.torch_index_url.replace("{build}", build)
            # Asked alone, or a preferred version that it lacks would come from the usual index.
            pinned = self._resolve(
                ["torch"],
                preferred,
                ["--no-deps"],
                {"UV_DEFAULT_INDEX": index},
                "--torch-index-url has no torch for this host.",
            ).read_text()
            # It also has old copies of other packages, so the usual index stays in reach for them.
            self.env["UV_INDEX"] = index
            return ["--index-strategy=unsafe-first-match"], pinned.strip()
        in_folder = Path(options.wheels).glob(f"torch-*+{build}-*.whl") if options.wheels else ()
        if found := [path.name.split("-")[1] for path in in_folder]:
            return [], "torch==" + max(found, key=lambda name: list(map(int, re.findall(r"\d+", name))))
        if options.wheels or options.index_url:
            _say(f"No {build} build of torch is named: taking the one that is there. See --torch-index-url.")
            return [], "torch"
        return [f"--torch-backend={build}"], "torch"

    def _resolve(
        self, needs: list[str], preferred: str, arguments: list[str], env: dict[str, str], failure: str
    ) -> Path:
        """Write a file with the exact versions that meet `needs`, and return its path."""
        wanted, lock = self.release / "wanted.txt", self.release / "lock.txt"
        wanted.write_text("\n".join(needs) + "\n")
        # uv keeps the versions in its output file wherever it can have them.
        lock.write_text(preferred)
        plain = ["--quiet", "--no-header", "--no-annotate", f"--python={python_of(self.release)}"]
        self._run([self.uv, "pip", "compile", *plain, *arguments, "-o", lock, wanted], failure, env)
        return lock

    def _fetch_uv(self, pip_wheel: Path) -> None:
        """Download uv with the server's pip, which runs from its wheel, as the host may have none."""
        _say("Fetching uv.")
        with tempfile.TemporaryDirectory(dir=self.installation.folder) as folder:
            pip = [sys.executable, "-I", pip_wheel / "pip", "--disable-pip-version-check", "--no-cache-dir"]
            self._run(
                [
                    *pip,
                    "download",
                    "--quiet",
                    "--only-binary=:all:",
                    "--dest",
                    folder,
                    *self.sources,
                    "uv>=0.11",
                ],
                "uv could not be fetched. Give --index-url for a mirror, or --wheels for a folder with it.",
            )
            with zipfile.ZipFile(next(Path(folder).glob("uv-*.whl"))) as archive:
                name = next(name for name in archive.namelist() if name.endswith("/scripts/uv"))
                program = Path(archive.extract(name, folder))
            program.chmod(0o755)
            program.replace(self.uv)

    def _make_environment(self) -> None:
        own = sys.executable if sys.version_info[:2] >= (3, 11) else PYTHON_FOR_OLD_HOSTS
        self._run(
            [
                self.uv,
                "venv",
                "--no-project",
                "--quiet",
                "--python",
                self.options.python or own,
                self.release,
            ],
            "The worker needs Python 3.11 or later, and uv found none. Name one with --python.",
        )

    def _preferred_versions(self, wheel: Path) -> str:
        """Return the versions that gpufleet is tested with, and for other packages those in use now."""
        with zipfile.ZipFile(wheel) as archive:
            tested = archive.read(_TESTED_VERSIONS).decode().splitlines()
        lines = [*self._packages_in(self.installation.current).values(), *tested]
        return "\n".join({_name_of(line): line for line in lines if "==" in line}.values()) + "\n"

    def _added_by_hand(self) -> list[str]:
        """Return the requirements for what someone has installed into the current release since."""
        current = self.installation.current
        if not (current and (current / "installed.txt").exists()):
            return []
        known = {*(current / "installed.txt").read_text().split(), *map(_name_of, self.options.packages)}
        added = [
            line
            for name, line in self._packages_in(current).items()
            if name not in known and not _OF_TORCH.fullmatch(name)
        ]
        if added:
            _say(f"Keeping what was installed by hand: {', '.join(added)}.")
        return added

    def _packages_in(self, release: Path | None) -> dict[str, str]:
        """Return, by name, a requirement for each package of a release. One that is broken has none."""
        if release is None:
            return {}
        argv = [str(self.uv), "pip", "freeze", "--quiet", "--python", str(python_of(release))]
        listed = subprocess.run(argv, env=self.env, cwd="/", stdout=subprocess.PIPE, text=True).stdout
        return {_name_of(line): line for line in listed.splitlines()}

    def _run(self, argv: list[object], failure: str, env: dict[str, str] | None = None) -> None:
        env = self.env | (env or {})
        if subprocess.run(list(map(str, argv)), env=env, cwd="/", stdin=subprocess.DEVNULL).returncode:
            raise UserError(failure)


def _name_of(requirement: str) -> str:
    name = re.match(r"\w[\w.-]*", requirement)
    return re.sub(r"[-_.]+", "-", name[0]).lower() if name else requirement


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
