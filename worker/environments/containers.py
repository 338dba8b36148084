"""Running a job in a container. The job's own account calls Docker or Podman, so it gains no rights."""

import contextlib
import grp
import pwd
from pathlib import Path

from gpufleet.wire import CardReading, Order
from worker.devices.base import DeviceProvider
from worker.environments.engines import Engine, ids_of
from worker.host.accounts import Account

# Podman takes a name without a registry only if the host says where to look. With docker:// before it,
# the name means what it means to Docker.
_PULL = """
if "$0" image inspect "$1" > /dev/null 2>&1; then
  echo "This node has $1 already."
else
  { "$0" pull "$1" 2>&1 || echo "The pull failed."; } | tee "$2"
  if [ "$(tail -n 1 "$2")" = "The pull failed." ]; then
    grep -q 'short-name' "$2" && echo "Reading the name as Docker would." && "$0" pull "docker://$1" || exit
  fi
fi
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
_OF_THE_CLIENT = ("PATH", "HOME", "LD_", "XDG_", "DOCKER_", "CONTAINER", "TMPDIR", "USER", "LOGNAME")


def pull(engine: Engine, image: str, variables_file: Path) -> list[str]:
    """Return a command that pulls an image if need be, and writes down the variables that it sets."""
    return ["/bin/sh", "-c", _PULL, engine.program, image, str(variables_file)]


def removal(engine: Engine, name: str) -> list[str]:
    """Return a command that removes a container, or fails. Killing Docker's client leaves it running."""
    return ["/bin/sh", "-c", _REMOVE, engine.program, name]


def entering(engine: Engine, name: str, on_a_terminal: bool = False) -> list[str]:
    """Return the words to put before a command, to run it in a container once that runs."""
    words = [*engine.global_options, "exec", "--interactive", *["--tty", "--env=TERM"] * on_a_terminal, name]
    return ["/bin/sh", "-c", _ONCE_IT_RUNS, engine.program, name, *words]


def name_the_account(engine: Engine, account: Account | None, folder: Path) -> list[str]:
    """Return the options that give the account's ids their names in a container, writing files in `folder`.

    Programs such as older torch, git and ssh fail for a user without a name. Podman adds one by itself.
    """
    uid, gid, groups = ids_of(account)
    if engine.name != "docker" or uid == 0:
        return []
    name = _user_name(account)
    files = {"passwd": ["root:x:0:0::/root:/bin/sh", f"{name}:x:{uid}:{gid}::/tmp:/bin/sh"], "group": []}
    for group in sorted({0, gid, *groups}):
        with contextlib.suppress(KeyError):
            files["group"].append(f"{grp.getgrgid(group).gr_name}:x:{group}:")
    for file, lines in files.items():
        (folder / file).write_text("".join(f"{line}\n" for line in lines))
        (folder / file).chmod(0o644)
    return [f"--volume={folder / file}:/etc/{file}:ro" for file in files]


def _user_name(account: Account | None) -> str:
    uid = ids_of(account)[0]
    try:
        return account.name if account else pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"user{uid}"


def command(
    engine: Engine,
    options: list[str],
    image: str,
    argv: list[str],
    env: dict[str, str],
    mounts: dict[str, bool],
    order: Order,
    devices: DeviceProvider,
    cards: list[CardReading],
    account: Account | None,
) -> tuple[list[str], dict[str, str]]:
    """Return the command line, and the variables it passes by name. `mounts` says which are writable."""
    words = [*engine.run_words(account, order.cpus, order.ram_cap_mb), *options]
    words += devices.container_arguments(engine.name, cards)
    user = _user_name(account)
    env = {"HOME": "/tmp", "USER": user, "LOGNAME": user} | env | devices.container_variables(cards)
    words += [f"--volume={path}:{path}:{'rw' if writable else 'ro'}" for path, writable in mounts.items()]
    by_name = {key: value for key, value in env.items() if not key.startswith(_OF_THE_CLIENT)}
    words += [f"--env={key}" if key in by_name else f"--env={key}={value}" for key, value in env.items()]
    return [*words, *(f"--env={key}" for key in order.secrets), image, *argv], by_name
