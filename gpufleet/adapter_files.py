"""Checking and renaming the files that a fine-tune names. The CLI and the server share this."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gpufleet import textfiles
from gpufleet.adapter_spec import FILE_SETTINGS, AdapterSpec
from gpufleet.datasets import check_examples
from gpufleet.errors import InvalidInput, UserError
from gpufleet.units import MIB

# Raise this when `check_file` refuses something new, so that the server checks its uploads again.
_CHECK_VERSION = 2
MAX_TEMPLATE_BYTES = 4 * MIB


def check_file(
    path: Path, name: str, setting: str, settings: AdapterSpec, most_chars: float = math.inf
) -> None:
    """Raise `InvalidInput` if the file can't serve as `setting`. `name` is its own, if it has one."""
    if setting == "chat_template":
        _check_template(path)
    else:
        check_examples(path, settings.format, settings.columns, most_chars, name, settings.method)


def check_key(name: str, setting: str, settings: AdapterSpec) -> list[object]:
    """Return all that the verdict of `check_file` depends on, besides the file's bytes."""
    if setting == "chat_template":
        return [_CHECK_VERSION, setting]
    return [_CHECK_VERSION, name, settings.format, settings.columns, settings.method]


def _check_template(path: Path) -> None:
    with path.open("rb") as file:
        raw = file.read(MAX_TEMPLATE_BYTES + 1)
    if len(raw) > MAX_TEMPLATE_BYTES:
        raise InvalidInput(("", "is over 4 MiB, so it is no chat template; give a Jinja file"))
    try:
        text = textfiles.decode(raw)
    except UserError as error:
        raise InvalidInput(("", str(error))) from None
    if not (re.search(r"\{[{%]", text) and "messages" in text):
        raise InvalidInput(("", "holds no template that reads messages; give a model's chat_template.jinja"))


def replace_names(job: dict[str, Any], setting: str, new: Mapping[str, str]) -> None:
    """Replace the names that are in `new`, in one adapter setting and among its values in the sweep."""

    def changed(given: object) -> object:
        if isinstance(given, list):
            return list(map(changed, given))
        return None if given is None else new.get(str(given), given)

    sweep = job.get("sweep") or []
    for values in (job["adapter"], *(sweep if isinstance(sweep, list) else [sweep])):
        for key in values.keys() & {setting, f"adapter.{setting}"}:
            values[key] = changed(values[key])


def names_files(changes: dict[str, Any]) -> set[str]:
    """Return the settings that name files among these changes to a job, whose keys may be dotted."""
    return {one for one in FILE_SETTINGS if changes.get(f"adapter.{one}") or changes.get("adapter")}
