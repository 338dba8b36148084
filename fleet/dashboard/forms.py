"""The submit form. It only gathers text: `JobSpec` does the checking, as for the CLI and the API."""

import re
import uuid
from typing import Any, get_args

from django import forms
from pydantic import TypeAdapter, ValidationError

from fleet.inventory.import_export.schema import parse_labels
from gpufleet import textfiles
from gpufleet.adapter_files import replace_names
from gpufleet.adapter_spec import FILE_SETTINGS, AdapterSpec
from gpufleet.errors import InvalidInput, UserError
from gpufleet.jobfile import read_job
from gpufleet.spec import OF_A_HOLD, JobSpec, Resources

_UPLOADS = TypeAdapter(dict[str, dict[str, str]])
# The adapter settings that are folded away until they are wanted, under their headings.
_FOLDED = {
    "Validation, splits and chat template": (
        *("eval_dataset", "chat_template", "split", "eval_split", "validation", "eval_every", "keep"),
    ),
    "More training options": (
        *("target_modules", "modules_to_save", "alpha", "dropout", "beta", "lr_schedule", "warmup_ratio"),
        *("warmup_steps", "gradient_accumulation", "precision", "quantize", "seed", "revision", "init_from"),
        *("use_rslora", "gradient_checkpointing"),
    ),
}


def _text(label: str, example: str = "", help_text: str = "") -> forms.CharField:
    widget = forms.TextInput({"placeholder": example, "autocomplete": "off", "spellcheck": "false"})
    return forms.CharField(label=label, required=False, help_text=help_text, widget=widget)


def _lines(label: str, example: str, help_text: str) -> forms.CharField:
    widget = forms.Textarea({"placeholder": example, "rows": 2, "spellcheck": "false"})
    return forms.CharField(label=label, required=False, help_text=help_text, widget=widget)


def _choice(setting: str, label: str, **words: str) -> forms.ChoiceField:
    """Offer an adapter setting's values. Its default comes first, and is sent as nothing."""
    field = AdapterSpec.model_fields[setting]
    choices = [
        ("" if one == field.default else one, words.get(one, one)) for one in get_args(field.annotation)
    ]
    return forms.ChoiceField(label=label, required=False, choices=choices)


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
    datasets = _text("Named data sets", "imagenet", "It goes to a node that has them.")
    max_parallel = _text("Sweep jobs at once", "all")
    notify = _text("Notify", "as your account says")
    base_model = _text(
        "Base model", "HuggingFaceTB/SmolLM2-135M-Instruct", "A Hub name, or a folder on the hosts."
    )
    # For each field that names files, the ref of each file that was uploaded for it, by name.
    uploads = forms.JSONField(widget=forms.HiddenInput, required=False)
    dataset = _lines(
        "Data set",
        "/nfs/me/train.jsonl",
        "JSONL, JSON, CSV, Parquet or text. Uploads, host paths or hf://datasets/OWNER/NAME, one a line.",
    )
    method = _choice("method", "Method", sft="sft: examples", dpo="dpo: preference pairs")
    format = _choice("format", "Format", auto="as the file shows")
    columns = _text("Columns", "question=q, answer=a")
    epochs = _text("Epochs", "3")
    steps = _text("Or steps", "by epochs")
    batch_size = _text("Batch size", "4")
    max_length = _text("Max length", "512")
    lr = _text("Learning rate", "2e-4")
    rank = _text("Rank", "16")

    eval_dataset = _text("Validation data", "a part of the data set", "With this, nothing is held out.")
    chat_template = _text("Chat template", "the model's own", "A Jinja file. It is saved with the adapter.")
    split = _text("Split", "train")
    eval_split = _text("Validation split", "none")
    validation = _text("Hold out", "0.02", "A share, or a count.")
    eval_every = _text("Validate every", "auto", "In steps.")
    keep = _choice("keep", "Keep", last="the last weights", best="the best weights")

    target_modules = _text("Target modules", "all linear")
    modules_to_save = _text("Modules to save", "none")
    alpha = _text("Alpha", "twice the rank")
    dropout = _text("Dropout", "0")
    beta = _text("DPO beta", "0.1")
    lr_schedule = _choice("lr_schedule", "Rate schedule")
    warmup_ratio = _text("Warm-up ratio", "0")
    warmup_steps = _text("Or warm-up steps", "0")
    gradient_accumulation = _text("Batches a step", "1")
    precision = _choice("precision", "Precision")
    quantize = _choice("quantize", "Quantize")
    seed = _text("Seed", "0")
    revision = _text("Model revision", "main")
    init_from = _text("Start from adapter", "none")
    use_rslora = forms.BooleanField(required=False, label="rsLoRA: scale by the root of the rank")
    gradient_checkpointing = forms.BooleanField(
        required=False, label="Gradient checkpointing: less memory, more time"
    )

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
    preemptible = forms.BooleanField(
        required=False, label="Preemptible: an urgent job may stop and requeue it"
    )
    wait_for_hardware = forms.BooleanField(
        required=False, label="Queue it even if no node could fit it today"
    )

    def clean_uploads(self) -> dict[str, dict[str, str]]:
        try:
            return _UPLOADS.validate_python(self.cleaned_data["uploads"] or {})
        except ValidationError:
            self.add_error(None, "The list of uploaded files is damaged. Load the page again.")
            return {}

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
        uploads = given.pop("uploads", {})
        resources = {name: given.pop(name) for name in Resources.model_fields if name in given}
        adapter = {name: given.pop(name) for name in AdapterSpec.model_fields if name in given}
        if given["kind"] == "adapter":
            given |= {"adapter": _adapter(adapter), "command": None, "workdir": None}
            _refer_to_uploads(given, uploads)
            if "gpu_types" in resources and "gpus" not in resources:
                resources.setdefault("vram", "auto")
        return JobSpec.parse({**given, "resources": resources or None})

    def blame(self, error: InvalidInput) -> None:
        shown = {field.name for field in self.visible_fields()} - {"kind"}
        for where, what in error.problems:
            field = next((part for part in where.split(".") if part in shown), None)
            if field and self.data.get("kind") != "file":
                # A file's own name, at the start of a message about it, keeps its case.
                text = re.sub(r"\badapter\.(\w+)", self._label_of, what)
                self.add_error(field, text if field in FILE_SETTINGS else text[0].upper() + text[1:])
            else:
                self.add_error(None, f"{where}: {what}" if where else what)

    def _label_of(self, setting: re.Match[str]) -> str:
        return f"“{self[setting[1]].label}”" if setting[1] in self.fields else setting[0]

    @property
    def folds(self) -> list[tuple[str, list[forms.BoundField], bool]]:
        """List each folded group's heading, its fields, and whether it has something to show."""
        groups = [(heading, [self[name] for name in names]) for heading, names in _FOLDED.items()]
        return [(heading, fields, any(map(_is_in_use, fields))) for heading, fields in groups]

    @property
    def has_more_options(self) -> bool:
        names = ("node", "labels", "nodes", "priority", "retries", "after", "notify", "env")
        return any(_is_in_use(self[name]) for name in (*names, "preemptible", "wait_for_hardware"))


def _is_in_use(field: forms.BoundField) -> bool:
    return bool(field.value() or field.errors)


def _adapter(given: dict[str, Any]) -> dict[str, Any]:
    if "dataset" in given:
        lines = [line.strip() for line in given["dataset"].splitlines() if line.strip()]
        given["dataset"] = lines if len(lines) > 1 else lines[0]
    if "epochs" in given and "steps" in given:
        raise InvalidInput(("steps", "would override the epochs; clear one of the two"))
    if "columns" in given:
        given["columns"] = _columns(given["columns"])
    return given


def _columns(text: str) -> object:
    """Read `question=q, answer=a`, or the `{question: q, answer: a}` of a job file."""
    if not text.startswith("{") and all("=" in part for part in text.split(",")):
        return {ours: theirs.strip() for ours, theirs in _variables(text.replace(",", "\n")).items()}
    try:
        return textfiles.load_document(text if text.startswith("{") else f"{{{text}}}")
    except UserError:
        raise InvalidInput(("columns", "can't be read; write question=my column, answer=my other")) from None


def _refer_to_uploads(job: dict[str, Any], uploads: dict[str, dict[str, str]]) -> None:
    """Put each upload's ref where its field shows its name, and keep the name beside it."""
    for setting in FILE_SETTINGS:
        refs = uploads.get(setting, {})
        replace_names(job, setting, refs)
        job["file_names"] = {ref: name for name, ref in refs.items()} | job.get("file_names", {})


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
