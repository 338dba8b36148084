"""A worker's settings. What is given on the command line is kept in its home for later starts."""

import os
import socket
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError

from gpufleet.errors import InvalidInput, UserError
from gpufleet.fields import Line, Seconds, SizeMb, Slug, Strict
from gpufleet.files import write_private
from gpufleet.textfiles import load_document

# Taken before Celery adds its own variables.
_ENVIRONMENT = dict(os.environ)
_NOT_FOR_JOBS = ("GPUFLEET_", "CELERY_", "DJANGO_SETTINGS_MODULE", "INVOCATION_ID", "NOTIFY_SOCKET")
# Programs would take these over the size of their own terminal.
_OF_OUR_TERMINAL = ("LINES", "COLUMNS")


def starting_environment() -> dict[str, str]:
    """Return the variables that the worker was started with, but for its options."""
    return {name: value for name, value in _ENVIRONMENT.items() if name != "GPUFLEET_OPTIONS"}


def inherited_environment() -> dict[str, str]:
    return {
        name: value
        for name, value in _ENVIRONMENT.items()
        if not (name.startswith(_NOT_FOR_JOBS) or name in _OF_OUR_TERMINAL)
    }


class Settings(Strict):
    name: Slug = Field(default_factory=lambda: socket.gethostname().split(".")[0][:63])
    address: Line | None = None
    cpus: Annotated[float, Field(gt=0, le=65536)] | None = None
    ram: SizeMb | None = None
    cards: str | None = None
    simulate: str | None = None
    run_as: str | None = None
    user_map: dict[str, str] = {}
    cgroups: bool = True
    containers: Literal["auto", "docker", "podman", "off"] = "auto"
    mps: bool = False
    memory_wait: Seconds = 20
    log_cap: SizeMb = 2048
    keep_caches: Seconds = 30 * 86400

    @classmethod
    def load(cls, home: Path, given: dict[str, Any]) -> Self:
        """Return the saved settings with `given` on top. The value `none` clears a saved one."""
        path = home / "settings.json"
        saved = load_document(path.read_text()) if path.exists() else {}
        if not isinstance(saved, dict):
            raise UserError(f"{path} is damaged. Delete it, and give the worker's options again.")
        merged = {key: value for key, value in {**saved, **given}.items() if value != "none"}
        if merged.get("memory_wait") == "0":
            merged["memory_wait"] = "0s"
        try:
            return cls.model_validate(merged)
        except ValidationError as error:
            problems = InvalidInput.from_pydantic(error.errors()).problems
            raise InvalidInput(*((f"--{key.replace('_', '-')}", why) for key, why in problems)) from None

    def save(self, home: Path) -> None:
        data = self.model_dump_json(include={"name", *self.model_fields_set}, indent=2) + "\n"
        path = home / "settings.json"
        if not path.exists() or path.read_text() != data:
            write_private(path, data)
