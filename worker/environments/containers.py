"""Running a job in a container. The job's own account calls Docker or Podman, so it gains no rights."""

import os
import shutil
from pathlib import Path

from gpufleet.errors import UserError
from gpufleet.wire import CardReading, Order
from worker.devices.base import DeviceProvider
from worker.host.accounts import Account

_PULL = """
"$0" image inspect "$1" > /dev/null 2>&1 && echo "This node has $1 already." || "$0" pull "$1" || exit
"$0" image inspect --format '{"entries": {{json .Config.Env}}}' "$1" > "$2"
"""
_ONCE_IT_RUNS = """
until [ "$("$0" container inspect --format '{{.State.Running}}' "$1" 2> /dev/null)" = true ]; do
  sleep 0.2
done
shift; exec "$0" "$@"
"""
_REMOVE = '"$0" rm --force "$1"; left=$("$0" ps --all --quiet --filter "name=$1") && [ -z "$left" ]'
# These would change what the client itself does, so they go by value. The rest stay out of `ps`.
_OF_THE_CLIENT = ("PATH", "HOME", "LD_", "XDG_", "DOCKER_", "CONTAINER", "TMPDIR")


def engine() -> str | None:
    """Find Podman, which needs no daemon and no rights, or else Docker if its daemon is there."""
    has_daemon = os.environ.get("DOCKER_HOST") or os.path.exists("/var/run/docker.sock")
    return shutil.which("podman") or (shutil.which("docker") if has_daemon else None)


def _engine() -> str:
    if program := engine():
        return program
    raise UserError("This node has neither Docker nor Podman. Install one, or name another environment.")


def pull(image: str, variables_file: Path) -> list[str]:
    """Return a command that pulls an image if need be, and writes down the variables that it sets."""
    return ["/bin/sh", "-c", _PULL, _engine(), image, str(variables_file)]


def removal(name: str) -> list[str]:
    """Return a command that removes a container, or fails. Killing Docker's client leaves it running."""
    return ["/bin/sh", "-c", _REMOVE, _engine(), name]


def entering(name: str, on_a_terminal: bool = False) -> list[str]:
    """Return the words to put before a command, to run it in a container once that runs."""
    options = ["--interactive", *["--tty", "--env=TERM"] * on_a_terminal]
    return ["/bin/sh", "-c", _ONCE_IT_RUNS, _engine(), name, "exec", *options, name]


def command(
    name: str,
    image: str,
    argv: list[str],
    cwd: Path,
    env: dict[str, str],
    mounts: dict[str, bool],
    order: Order,
    devices: DeviceProvider,
    cards: list[CardReading],
    account: Account | None,
) -> tuple[list[str], dict[str, str]]:
    """Return the command line, and the variables it passes by name. `mounts` says which are writable."""
    program = _engine()
    uid, gid = (account.uid, account.gid) if account else (os.getuid(), os.getgid())
    words = [program, "run", "--rm", "--init", "--name", name, "--network=host", "--ipc=host"]
    words += [f"--workdir={cwd}", f"--cpus={order.cpus:g}", "--entrypoint="]
    words += [f"--memory={order.ram_cap_mb}m", f"--memory-swap={order.ram_cap_mb}m"] * bool(order.ram_cap_mb)
    if Path(program).name == "podman":
        words += ["--userns=keep-id"] * bool(uid)
    else:
        words += [f"--user={uid}:{gid}"]
    words += devices.container_arguments(Path(program).name, cards)
    env = env | devices.container_variables(cards)
    env.setdefault("HOME", "/tmp")
    words += [f"--volume={path}:{path}:{'rw' if writable else 'ro'}" for path, writable in mounts.items()]
    by_name = {key: value for key, value in env.items() if not key.startswith(_OF_THE_CLIENT)}
    words += [f"--env={key}" if key in by_name else f"--env={key}={value}" for key, value in env.items()]
    return [*words, *(f"--env={key}" for key in order.secrets), image, *argv], by_name
