"""Getting a launch's software ready, and describing to its supervisor what to start."""

import os
import shutil
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import gpufleet
from gpufleet import sweeps
from gpufleet.fields import is_assigned
from gpufleet.service_spec import PORT_VARIABLE
from gpufleet.spec import JobSpec
from gpufleet.units import MIB
from gpufleet.wire import CardReading, Order
from worker import kinds
from worker.context import Context
from worker.environments import containers, prefixes
from worker.environments.engines import Engine
from worker.environments.setup import Setup
from worker.host.accounts import Account, may_enter
from worker.launch import env_vars
from worker.supervisor.cgroups import Cgroup
from worker.supervisor.folder import LaunchFolder

INJECTED = Path(__file__).parents[1] / "injected"


def _with_paths(env: dict[str, str], name: str, *first: str) -> dict[str, str]:
    return env | {name: os.pathsep.join(filter(None, [*first, env.get(name)]))} if first else env


@dataclass
class ProcessSpec:
    context: Context
    folder: LaunchFolder
    order: Order
    spec: JobSpec
    account: Account | None
    add_notice: Callable[[str, str], None]
    argv: list[str]
    cwd: Path
    port: int | None = None
    _prefix: Path | None = None
    _python_path: list[str] = field(default_factory=list)
    _of_environment: dict[str, str] = field(default_factory=dict)
    """The variables that the environment or the image sets."""
    _exported: dict[str, str] = field(default_factory=dict)

    @property
    def _setup(self) -> Setup:
        return Setup(self.context.home, self.folder, self.order, self.spec, self.account, self.order.secrets)

    @cached_property
    def _engine(self) -> Engine:
        return self.context.engines.engine_for(self.account, needs_cards=bool(self.order.cards))

    def set_up(self) -> None:
        """Find, build or pull the job's environment. An attached launch only prints, and needs none."""
        wanted = self.spec.environment
        if wanted is None or self.order.base_launch:
            return
        needs_trainer = kinds.named(self.spec.kind).needs_trainer
        if wanted.needs_setup:
            self.add_notice("setup", f"Setting up its environment, {wanted}.")
        if wanted.image:
            self._of_environment = self._setup.pull(self._engine, wanted.image)
        elif wanted.recipe:
            built = self._setup.build(self.cwd, inherit_by_default=needs_trainer)
            self._prefix, self._python_path, self._of_environment = (
                built.prefix,
                built.python_path,
                built.variables,
            )
            self.add_notice("set_up", built.said)
        else:
            self._prefix = prefixes.find(wanted, env_vars.of_account(self.account))
            if needs_trainer:
                prefixes.check_trainer(self._prefix)

    def run_setup_lines(self) -> None:
        """Run `setup` with the job's variables and cards. In an image, it runs just before the command."""
        spec, wanted = self.spec, self.spec.environment
        is_shared = wanted is None or bool(wanted.recipe)
        wants_layer = kinds.named(spec.kind).is_used_by_hand and is_shared
        if self.order.base_launch or spec.image or not (spec.setup or wants_layer):
            return
        if not (spec.setup or self.account is None or may_enter(self.account, sys.executable)):
            return
        held = {share.uuid for share in self.order.cards}
        cards = (self.context.host.devices.read().cards or []) if held else []
        own = self._variables([card for card in cards if card.uuid in held])
        exported = self._setup.run_lines(self.cwd, lambda argv: self._entering(argv, own))
        ours = {*filter(is_assigned, own), *[PORT_VARIABLE] * bool(self.port)}
        self._exported = {name: value for name, value in exported.items() if name not in ours}

    def _variables(self, cards: list[CardReading]) -> dict[str, str]:
        own = env_vars.variables_of(self.spec, self.order, self.folder, self.context.address)
        own |= {PORT_VARIABLE: str(self.port)} if self.port else {}
        return own | self._way_to_the_server() | self.context.host.devices.job_variables(cards)

    def _way_to_the_server(self) -> dict[str, str]:
        """Return where the API is, for a job that was given a token of its own."""
        if "GPUFLEET_TOKEN" not in self.order.secrets:
            return {}
        connection = self.context.server.connection
        if not connection.ca_cert:
            return {"GPUFLEET_URL": connection.url}
        (copy := shutil.copyfile(connection.ca_cert, self.folder.path / "server.pem")).chmod(0o644)
        return {"GPUFLEET_URL": connection.url, "GPUFLEET_CA_CERT": str(copy)}

    def _entering(self, argv: list[str], own: dict[str, str]) -> tuple[list[str], dict[str, str]]:
        """Return the command line and variables that run `argv` on the host, in the job's environment."""
        env = env_vars.on_host(self.account) | self._of_environment | own
        env = _with_paths(env, "PYTHONPATH", *self._python_path)
        if self._prefix:
            argv, env = prefixes.enter(self._prefix, argv, env)
        return argv, _with_paths(
            env, "PATH", *[str(self.folder.project / "bin")] * self.folder.project.exists()
        )

    def _with_hooks(self, env: dict[str, str]) -> dict[str, str]:
        is_wanted = kinds.named(self.spec.kind).runs_own_program or self._exported
        return _with_paths(env, "PYTHONPATH", str(INJECTED)) if is_wanted else env

    def describe(self, cards: list[CardReading]) -> dict[str, Any]:
        """Return the contents of run.json: what the supervisor starts, and the limits that it enforces."""
        order, spec, kind = self.order, self.spec, kinds.named(self.spec.kind)
        own, image = self._variables(cards), spec.image
        # Each attached launch has its own limits in time.
        is_timed = kind.is_timed and not order.attached_launches
        program = kind.terminal_program(spec, order)
        return {
            **(self._in_container(image, own, cards) if image else self._on_host(own, cards)),
            "cwd": str(self.cwd),
            "account": self.account and asdict(self.account),
            "cpus": order.cpus,
            "port": self.port,
            "terminal": None if program is None else {"argv": program, "before": self._setup_in_image()},
            # An attached launch only prints, and of an engine's own container we may see only the client.
            "measured": kind.is_measured
            and not (order.base_launch or (image and self._engine.enforces_limits)),
            "ram_mb": order.ram_cap_mb,
            "time_limit_s": spec.time_limit if is_timed else None,
            "silence_limit_s": spec.silence_limit if is_timed else None,
            "grace_s": spec.grace,
            "may_requeue": bool(spec.slurm and spec.slurm.may_requeue),
            "lease_s": order.lease_s,
            "contact_file": str(self.context.contact_file),
            "log_cap_bytes": self.context.settings.log_cap * MIB,
        }

    def _on_host(self, own: dict[str, str], cards: list[CardReading]) -> dict[str, Any]:
        argv, env = self._entering(self.argv, own)
        env = self._with_hooks(env | self._exported)
        if self._prefix or self._exported:  # For a login shell, whose profile may replace PATH.
            usual = env_vars.on_host(self.account)["PATH"].split(os.pathsep)
            added = [one for one in env["PATH"].split(os.pathsep) if one not in usual]
            env["GPUFLEET_ENVIRONMENT_PATH"] = os.pathsep.join(added or usual[:1])
        if self.order.nodes > 1 and kinds.named(self.spec.kind).runs_own_program:
            env = _with_paths(env, "PATH", str(INJECTED / "bin"))
        env |= self.context.host.devices.share_variables(self.order, cards)
        enter = dict.fromkeys(("plain", "terminal"), argv[: len(argv) - len(self.argv)])
        return {"argv": argv, "env": env, "enter": enter, "cgroup": self._make_cgroup()}

    def _setup_in_image(self) -> list[str]:
        """Return the words that run `setup` before a command in the job's image, if it has both."""
        lines = sweeps.filled_command(self.spec.setup or "", env_vars.data_paths(self.order))
        return ["/bin/sh", "-ec", f'{lines}\nexec "$@"', "setup"] if lines and self.spec.image else []

    def _in_container(self, image: str, own: dict[str, str], cards: list[CardReading]) -> dict[str, Any]:
        """Return the part of run.json that starts a container."""
        name, order, engine = f"gpufleet-{self.folder.path.name}", self.order, self._engine
        mounts = dict.fromkeys(order.datasets.values(), False) | {str(self.folder.work): True}
        mounts |= {self.spec.workdir: True} if self.spec.workdir else {}
        devices = self.context.host.devices
        mounts |= dict.fromkeys((str(INJECTED), str(Path(gpufleet.__file__).parent)), False)
        own = self._with_hooks({"PYTHONPATH": self._of_environment.get("PYTHONPATH", "")} | own)
        # A job that is its terminal needs what `setup` exports there.
        is_a_terminal = kinds.named(self.spec.kind).terminal_program(self.spec, order) is not None
        before = [] if is_a_terminal else self._setup_in_image()
        options = [f"--name={name}", f"--workdir={self.cwd}"]
        options += containers.name_the_account(engine, self.account, self.folder.path)
        argv, passed = containers.command(
            engine, options, image, [*before, *self.argv], own, mounts, order, devices, cards, self.account
        )
        client = env_vars.of_account(self.account)
        return {
            "argv": argv,
            "env": client | passed,
            "enter": {
                "plain": containers.entering(engine, name),
                "terminal": containers.entering(engine, name, True),
            },
            "cleanup": {"argv": containers.removal(engine, name), "env": client},
            "cgroup": None if engine.enforces_limits else self._make_cgroup(),
        }

    def _make_cgroup(self) -> dict[str, Any] | None:
        if self.context.cgroups is None:
            return None
        arguments = self.context.cgroups.child(self.folder.path.name)
        try:
            Cgroup(**arguments).create(self.order.cpus, self.order.ram_cap_mb)
        except OSError as error:
            Cgroup(**arguments).remove()
            self.add_notice(
                "no_cgroup", f"Its limits are enforced by watching, as its cgroup failed: {error}."
            )
            return None
        return arguments
