"""Getting a launch's software ready, and describing to its supervisor what to start."""

import os
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from gpufleet.spec import JobSpec
from gpufleet.units import MIB
from gpufleet.wire import CardReading, Order
from worker import kinds
from worker.context import Context
from worker.environments import containers, prefixes
from worker.environments.setup import Setup
from worker.host.accounts import Account
from worker.launch import env_vars
from worker.supervisor.cgroups import Cgroup
from worker.supervisor.folder import LaunchFolder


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
    _prefix: Path | None = None
    _python_path: list[str] = field(default_factory=list)

    def set_up(self) -> None:
        """Find, build or pull the job's environment. An attached launch only prints, and needs none."""
        wanted = self.spec.environment
        if wanted is None or self.order.base_launch:
            return
        needs_trainer = kinds.named(self.spec.kind).needs_trainer
        setup = Setup(self.context.home, self.folder, self.order, self.spec, self.account, self.order.secrets)
        if wanted.needs_setup:
            self.add_notice("setup", f"Setting up its environment, {wanted}.")
        if wanted.image:
            setup.pull(wanted.image)
        elif wanted.recipe:
            built = setup.build(self.cwd, inherit_by_default=needs_trainer)
            self._prefix, self._python_path = built.prefix, built.python_path
            self.add_notice("set_up", built.said)
        else:
            self._prefix = prefixes.find(wanted, env_vars.of_account(self.account))
            if needs_trainer:
                prefixes.check_trainer(self._prefix)

    def describe(self, cards: list[CardReading]) -> dict[str, Any]:
        """Return the contents of run.json: what the supervisor starts, and the limits that it enforces."""
        order, spec, kind = self.order, self.spec, kinds.named(self.spec.kind)
        own = env_vars.variables_of(spec, order, self.folder, self.context.address)
        own |= self.context.host.devices.job_variables(cards)
        image = spec.environment and spec.environment.image
        # Each attached launch has its own limits in time.
        is_timed = kind.is_timed and not order.attached_launches
        return {
            **(self._in_container(image, own, cards) if image else self._on_host(own, cards)),
            "cwd": str(self.cwd),
            "account": self.account and asdict(self.account),
            "cpus": order.cpus,
            # An attached launch only prints, and of a container we may see only the client.
            "measured": kind.is_measured and not (order.base_launch or image),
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
        argv, env = self.argv, env_vars.on_host(self.account) | own
        if self._python_path:
            env["PYTHONPATH"] = os.pathsep.join(filter(None, [*self._python_path, env.get("PYTHONPATH")]))
        if self._prefix:
            argv, env = prefixes.enter(self._prefix, argv, env)
        env |= self.context.host.devices.share_variables(self.order, cards)
        return {"argv": argv, "env": env, "cgroup": self._make_cgroup()}

    def _in_container(self, image: str, own: dict[str, str], cards: list[CardReading]) -> dict[str, Any]:
        """Return the part of run.json that starts a container, whose engine enforces the limits."""
        name, order = f"gpufleet-{self.folder.path.name}", self.order
        mounts = dict.fromkeys(order.datasets.values(), False) | {str(self.folder.work): True}
        mounts |= {self.spec.workdir: True} if self.spec.workdir else {}
        devices = self.context.host.devices
        argv, passed = containers.command(
            name, image, self.argv, self.cwd, own, mounts, order, devices, cards, self.account
        )
        client = env_vars.of_account(self.account)
        return {
            "argv": argv,
            "env": client | passed,
            "cleanup": {"argv": containers.removal(name), "env": client},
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
