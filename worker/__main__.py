"""The worker's entry point. `gpufleet worker` passes it options in the environment, out of `ps`'s sight."""

import json
import logging
import os
import sys
import threading
from pathlib import Path
from typing import Any, NoReturn

from gpufleet.errors import UserError
from gpufleet.files import lock_home, raise_open_file_limit
from worker import systemd, upgrades
from worker.agent import Agent, Refused
from worker.client import Server, enrol
from worker.context import Context
from worker.devices.nvidia import mps
from worker.devices.selection import choose_provider
from worker.environments import setup
from worker.host import containment, job_limits
from worker.host.accounts import account_for, check_accounts
from worker.host.readings import Host
from worker.settings import Settings
from worker.tasks import run_celery

log = logging.getLogger("worker")


def start(options: dict[str, Any]) -> None:
    home = Path(options["home"]).expanduser().resolve()
    if not options.get("write_unit"):
        upgrades.leave_the_link(home, options)
    settings = Settings.load(home, options["settings"])
    if options.get("write_unit") and settings.cards is None and "CUDA_VISIBLE_DEVICES" in os.environ:
        # The unit won't have this shell's variables.
        settings = settings.model_copy(update={"cards": os.environ["CUDA_VISIBLE_DEVICES"]})
    devices = choose_provider(home, settings)
    logging.basicConfig(format=f"%(asctime)s {settings.name}: %(message)s", datefmt="%H:%M:%S")
    log.setLevel(logging.WARNING if options.get("quiet") else logging.INFO)
    lock_home(home, "worker")
    raise_open_file_limit()
    for warning in check_accounts(settings, home):
        log.warning(warning)
    if settings.mps:
        mps.check(settings)
    connection = enrol(
        home, settings.name, options.get("server"), options.get("token"), options.get("ca_cert")
    )
    settings.save(home)
    if unit := options.get("write_unit"):
        return systemd.write_unit(home, unit)
    if options.get("parent_pipe") is not None:
        threading.Thread(target=_exit_with_parent, args=[options["parent_pipe"]], daemon=True).start()
    cgroups = containment.find_parents() if settings.cgroups else None
    host = Host(home, devices, settings.cpus, settings.ram)
    context = Context(home, settings, Server(connection, home), host, cgroups)
    agent = Agent(context)
    if options.get("trial"):
        return agent.try_server()
    job_limits.record(home, cgroups)
    threading.Thread(
        target=context.engines.keep_trying, args=[account_for("", settings)], name="engines", daemon=True
    ).start()
    first_reply = agent.connect()
    log.info("Online at %s. Limits are enforced by %s.", connection.url, containment.describe(cgroups))
    threading.Thread(target=_keep_syncing, args=[agent], name="sync", daemon=True).start()
    threading.Thread(
        target=setup.keep_expiring, args=[home, settings.keep_caches], name="expiry", daemon=True
    ).start()
    run_celery(agent, first_reply)
    return log.info("Stopped. Running jobs go on, and are picked up at the next start.")


def _keep_syncing(agent: Agent) -> None:
    try:
        agent.run()
    except Refused as error:
        _fail(error)


def _exit_with_parent(pipe: int) -> None:
    """End this worker when `gpufleet up`, which holds the pipe's other end, is gone."""
    os.read(pipe, 1)
    os._exit(0)


def _fail(error: UserError) -> NoReturn:
    print(f"Error: {error}", file=sys.stderr, flush=True)
    os._exit(systemd.EXIT_REFUSED if isinstance(error, Refused) else 1)


if __name__ == "__main__":
    try:
        start(json.loads(os.environ.pop("GPUFLEET_OPTIONS")))
    except UserError as error:
        _fail(error)
    except KeyboardInterrupt:
        sys.exit(130)
