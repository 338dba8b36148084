"""The submit form. It only gathers text: `JobSpec` does the checking, as for the CLI and the API."""

import uuid
from typing import Any

from django import forms

from fleet.inventory.files.entries import parse_labels
from gpufleet.adapter_spec import AdapterSpec
from gpufleet.errors import InvalidInput, UserError
from gpufleet.jobfile import read_job
from gpufleet.spec import OF_A_HOLD, JobSpec, Resources


def _text(label: str, example: str = "", help_text: str = "") -> forms.CharField:
    widget = forms.TextInput({"placeholder": example, "autocomplete": "off", "spellcheck": "false"})
    return forms.CharField(label=label, required=False, help_text=help_text, widget=widget)


def _lines(label: str, example: str, help_text: str) -> forms.CharField:
    widget = forms.Textarea({"placeholder": example, "rows": 2, "spellcheck": "false"})
    return forms.CharField(label=label, required=False, help_text=help_text, widget=widget)


class SubmitForm(forms.Form):
    key = forms.CharField(
        widget=forms.HiddenInput, required=False, max_length=64, initial=lambda: uuid.uuid4().hex
    )
    kind = forms.ChoiceField(
        choices=[
            ("command", "Command"),
            ("adapter", "Adapter"),
            ("hold", "Hold cards"),
            ("file", "Job file"),
        ],
        initial="command",
        widget=forms.RadioSelect,
    )
    name = _text("Name", "optional")
    project = _text("Project", "default")

    command = _lines("Command", "python train.py --lr 1e-4", "It runs in sh.")
    workdir = _text("Or run in", "/nfs/me/project", "A folder on the hosts, in place of sending one.")

    file = forms.CharField(
        label="Job file",
        required=False,
        strip=False,
        help_text="YAML or JSON, as for gpufleet submit.",
        widget=forms.Textarea(
            {
                "placeholder": "command: python train.py\nresources: {gpus: 1}",
                "rows": 16,
                "spellcheck": "false",
            }
        ),
    )
    code = forms.CharField(widget=forms.HiddenInput, required=False)
    git = forms.JSONField(widget=forms.HiddenInput, required=False)
    environment = _text(
        "Environment",
        "the worker's own",
        "requirements.txt, pyproject.toml, /path/to/venv, conda:NAME or image:NAME.",
    )
    secrets = _text("Secrets", "HF_TOKEN", "Names, from your account or the project.")
    datasets = _text("Data sets", "imagenet", "It goes to a node that has them.")
    max_parallel = _text("Sweep jobs at once", "all")
    notify = _text("Notify", "as your account says")
    base_model = _text(
        "Base model", "HuggingFaceTB/SmolLM2-135M-Instruct", "A Hub name, or a folder on the hosts."
    )
    dataset = _text(
        "Data set", "/nfs/me/train.jsonl", "JSONL, JSON, CSV, Parquet or text; or hf://datasets/OWNER/NAME."
    )
    steps = _text("Steps", "3 epochs")
    batch_size = _text("Batch size", "4")
    max_length = _text("Max length", "512")
    lr = _text("Learning rate", "2e-4")
    rank = _text("Rank", "16")
    target_modules = _text("Target modules", "all linear")

    gpus = _text("GPUs", "0")
    vram = _text("VRAM per GPU", "whole card", "Such as 8GiB, or auto.")
    cpus = _text("CPUs", "1")
    ram = _text("RAM", "no limit")
    time_limit = _text("Time limit", "none", "Such as 2h.")
    gpu_types = _text("GPU types", "any", "Such as h100, a100.")

    node = _text("Node", "any")
    labels = _text("Labels", "room=lab2")
    nodes = _text("Nodes", "1")
    priority = _text("Priority", "50", "0 to 100.")
    retries = _text("Retries", "0")
    after = _text("After jobs", "12, 13")
    env = _lines("Variables", "SEED=1", "NAME=value, one a line.")
    sweep = _lines(
        "Sweep", "lr = 1e-4, 3e-4", "NAME = values, one a line: an adapter setting, or {NAME} in the command."
    )
    early_stopping = forms.BooleanField(required=False, label="Stop the sweep's losers early")
    format = forms.CharField(widget=forms.HiddenInput, required=False)
    preemptible = forms.BooleanField(
        required=False, label="Preemptible: an urgent job may stop and requeue it"
    )
    wait_for_hardware = forms.BooleanField(
        required=False, label="Queue it even if no node could fit it today"
    )

    def spec(self) -> JobSpec:
        """Call after `is_valid`. Raises `InvalidInput`."""
        given: dict[str, Any] = {
            name: value for name, value in self.cleaned_data.items() if value and name != "key"
        }
        if given["kind"] == "file":
            return _from_file(given)
        if given["kind"] == "hold":
            given = {
                name: value for name, value in given.items() if name in (*OF_A_HOLD, *Resources.model_fields)
            }
        if "labels" in given:
            try:
                given["labels"] = parse_labels(given["labels"])
            except ValueError as error:
                raise InvalidInput(("labels", str(error))) from None
        if "env" in given:
            given["env"] = _variables(given["env"])
        if "sweep" in given:
            grid = _variables(given["sweep"], "sweep")
            given["sweep"] = {
                name: [one.strip() for one in values.split(",")] for name, values in grid.items()
            }
        if given["kind"] != "adapter":
            given.pop("early_stopping", None)
        if "after" in given:
            given["after"] = given["after"].replace(",", " ").split()
        if "command" in given:
            given["command"] = given["command"].replace("\r\n", "\n")
        given.pop("file", None)
        resources = {name: given.pop(name) for name in Resources.model_fields if name in given}
        adapter = {name: given.pop(name) for name in AdapterSpec.model_fields if name in given}
        if given["kind"] == "adapter":
            given |= {"adapter": adapter, "command": None, "workdir": None}
        return JobSpec.parse({**given, "resources": resources or None})

    def blame(self, error: InvalidInput) -> None:
        shown = {field.name for field in self.visible_fields()} - {"kind"}
        for where, what in error.problems:
            field = next((part for part in where.split(".") if part in shown), None)
            if field and self.data.get("kind") != "file":
                self.add_error(field, what[0].upper() + what[1:])
            else:
                self.add_error(None, f"{where}: {what}" if where else what)


def _from_file(given: dict[str, Any]) -> JobSpec:
    """A folder that was picked takes the place of the file's own `code`."""
    picked = {"code": given["code"], "git": given.get("git"), "workdir": None} if "code" in given else {}
    try:
        return read_job(given.get("file", "").removeprefix("\ufeff"), **picked)
    except InvalidInput:
        raise
    except UserError as error:
        raise InvalidInput(("", f"In the job file, {error}")) from None


def _variables(text: str, field: str = "env") -> dict[str, str]:
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    if bad := next((line for line in lines if "=" not in line), None):
        raise InvalidInput((field, f"{bad!r:.60} has no =; write NAME=value"))
    return {name.strip(): value for name, _, value in (line.partition("=") for line in lines)}
