"""Rewording the API's refusals for a form, which has labels and pages in place of keys and commands."""

import re
from collections.abc import Mapping
from datetime import datetime

from django.utils import dateformat, timezone
from pydantic import ValidationError

from gpufleet.errors import InvalidInput, UserError
from gpufleet.moments import IN_TEXT

_ON_THE_PAGES = {
    r"`gpufleet jobs` lists them": "the Jobs page lists them",
    r"`gpufleet projects` lists": "the Lab page lists",
    r"`gpufleet adapters` lists them": "the Adapters page lists them",
    r"set it with `gpufleet secrets set \w+`": "set it on your account's page",
    r"with `gpufleet datasets set`": "under Lab, Data sets",
    r"with `gpufleet notify allow`": "under Lab, Notifications",
    r"give the ref that POST /api/v1/uploads returns;.*": "pick the folder to send, with “Pick a folder…”",
    r"give the ref that POST /api/v1/uploads returns,.*": "upload it, or give an absolute path on the hosts",
}
_IN_THE_FIELDS = {
    r"set wait_for_hardware: true": "tick “Queue it even if no node could fit it today”, under More options",
    r"give it, or workdir": "pick a folder, or fill in “Or run in”",
    r"use code to send a folder": "to send a folder, pick it as “Code folder”",
    r"can't be used with code": "can't be used with a code folder",
    r"a file under code": "a file in the code folder",
    r"in command or env, with no \$": "in “Command” or “Variables”, with no $",
    r"such as adapter\.lr": "such as lr in a fine-tune",
    r"such as \[python, train\.py\]": "such as python train.py",
    r"is required; add it": "is required; fill it in",
    r"; give base_model and dataset": "; fill in “Base model” and “Data set”",
}
# Text in quotes is the person's own, and stays as it is.
_SETTING = re.compile(
    r"(?<!\w)'[^']*'|\b(?:adapter|resources)\.(\w+)|\b([a-z]+_[a-z_]+|gpus|vram|workdir)\b(?![./=])"
)


def problems_of(error: UserError | ValidationError, labels: Mapping[str, str]) -> list[str]:
    """List a refusal's problems, each after the label of the field that it is about."""
    refusal = InvalidInput.from_pydantic(error.errors()) if isinstance(error, ValidationError) else error
    found = []
    for where, what in refusal.problems if isinstance(refusal, InvalidInput) else [("", str(refusal))]:
        label, text = (
            next((labels[part] for part in where.split(".") if part in labels), where),
            reworded(what, {}),
        )
        found.append(as_sentence(f"{label}: {text}" if label else text))
    return found


def reworded(text: str, labels: Mapping[str, str]) -> str:
    """Name pages in place of commands, and the fields in `labels` in place of their settings."""
    for pattern, words in (_ON_THE_PAGES | (_IN_THE_FIELDS if labels else {})).items():
        text = re.sub(pattern, words, text)

    def labelled(setting: re.Match[str]) -> str:
        label = labels.get(setting[1] or setting[2])
        return f"“{label}”" if label else setting[0]

    return with_local_times(_SETTING.sub(labelled, text))


def with_local_times(text: str) -> str:
    """Rewrite the ISO 8601 times in a message in the reader's zone. An example stays as it must be typed."""

    def local(found: re.Match[str]) -> str:
        if text[: found.start()].endswith(("such as ", "'")):
            return found[0]
        try:
            return dateformat.format(timezone.localtime(datetime.fromisoformat(found[0])), "D j M Y, H:i T")
        except ValueError:
            return found[0]

    return IN_TEXT.sub(local, text)


def as_sentence(text: str) -> str:
    return text[:1].upper() + text[1:] + "." * (text[-1:] not in ".?!")
