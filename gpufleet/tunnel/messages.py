"""What the ends of a tunnel tell each other.

The client sends an `Ask`. The server passes it on as a `Request`, and the worker answers with a `Control`
that has `ready` or `error`. From then on a text message is a `Control`, and a binary one is a channel's
number and its data.
"""

from typing import Annotated, Literal, NamedTuple
from uuid import UUID

from pydantic import BaseModel, Field, field_validator

from gpufleet.fields import MAX_ID, Line, Text

DIAL_PATH = "/worker/tunnel"
TICKET_HEADER = "X-Gpufleet-Ticket"
MAX_COMMAND_BYTES = 64 * 1024
# The first byte of a binary message. A terminal sends what it showed earlier as ASIDE; a command, its errors.
MAIN, ASIDE = 0, 1
# Only a container's image knows whether it has bash. An account's .bashrc is read, but its conda, pyenv or
# choice of cards must not take the place of the job's.
_START_SHELL = """
command -v bash > /dev/null || exec /bin/sh "$@"
[ $# = 0 ] && [ -t 0 ] || exec bash --norc "$@"
exec bash --rcfile /dev/fd/9 9<< 'END'
exec 9<&-
_of_the_job=$(declare -p CUDA_VISIBLE_DEVICES VIRTUAL_ENV CONDA_PREFIX 2> /dev/null) _path=$PATH _folder=$PWD
[ -r ~/.bashrc ] && . ~/.bashrc
eval "$_of_the_job"; [ "$PATH" = "$_path" ] || PATH=$_path:$PATH; cd "$_folder"
unset _of_the_job _path _folder
END
"""
SHELL = ["/bin/sh", "-c", _START_SHELL, "sh"]

Cells = Annotated[int, Field(ge=0, le=10_000)]


def as_argv(command: list[str] | str) -> list[str]:
    """Return a command's words. A string is a script for the job's shell."""
    return [*SHELL, "-c", command] if isinstance(command, str) else command


class Data(NamedTuple):
    channel: int
    payload: bytes


class Ask(BaseModel):
    """What a client wants of a job."""

    target: Literal["exec", "terminal", "port", "ssh"]
    node: Line | None = Field(None, description="Of a job on several nodes; by default, the first.")
    command: list[Text] = Field([], max_length=10_000)
    term: Annotated[str, Field(pattern=r"^[\w.+-]{0,60}$")] = ""
    """For `exec`, a terminal of this type is made for the command."""
    rows: Cells = 24
    columns: Cells = 80
    offset: int | None = Field(None, ge=0, le=MAX_ID, description="Where in a terminal or file to go on.")
    port: int | None = Field(None, ge=1, le=65535, description="By default, a service's own.")
    only_check: bool = Field(False, description="Find out whether the port listens, and don't connect.")

    @field_validator("command")
    @classmethod
    def _fits(cls, command: list[str]) -> list[str]:
        if sum(len(word.encode()) + 4 for word in command) > MAX_COMMAND_BYTES:
            raise ValueError("is over 64 KiB; send a script through standard input")
        return command


class Request(Ask):
    """What the server wants of a launch, for a client or for itself."""

    target: Literal["exec", "terminal", "port", "ssh", "list", "read"]  # type: ignore[assignment]
    launch: UUID
    pooled: bool = False
    """The server keeps this connection for later requests, so that being open is no sign of use."""
    checkpoint: bool = False
    path: str = ""
    """The file to read, or what the listed paths must contain."""
    limit: int = 1000


class Control(BaseModel):
    ready: bool = False
    error: str = ""
    status: int = Field(409, ge=400, le=599, description="Of an error, as in HTTP.")
    ack: int = Field(0, ge=0, description="This many more bytes have been consumed.")
    eof: bool = False
    last: bool = Field(False, description="Nothing follows, and the receiver is to close.")
    exit: int | None = None
    rows: Cells = 0
    columns: Cells = 0
    offset: int | None = None
    """Of a terminal: how much it has shown, up to the next data on the main channel."""
    size: int = Field(0, ge=0)
