"""The submit form's fields. `tabs` turns their text into a `JobSpec`, which does the checking."""

import re
import uuid
from datetime import datetime
from functools import cached_property
from typing import get_args

from django import forms
from pydantic import TypeAdapter, ValidationError

from fleet import submission
from fleet.accounts.models import User
from fleet.dashboard.form_errors import as_sentence, reworded
from fleet.dashboard.tabs import SECTIONS, TABS, UNSENT, Tab
from gpufleet.adapter_spec import FILE_SETTINGS, AdapterSpec
from gpufleet.errors import InvalidInput, UserError
from gpufleet.spec import JobSpec

_UPLOADS = TypeAdapter(dict[str, dict[str, str]])
_OF_THE_PAGE = ("key", "code_note")
# The adapter settings that are folded away until they are wanted, under their headings.
_FOLDED = {
    "Validation, splits and chat template": (
        *("eval_dataset", "chat_template", "split", "eval_split", "validation", "eval_every", "keep"),
    ),
    "More training options": (
        *("target_modules", "modules_to_save", "alpha", "dropout", "beta", "lr_schedule", "warmup_ratio"),
        *("warmup_steps", "gradient_accumulation", "precision", "quantize", "seed", "revision", "init_from"),
        *("offload", "shard", "use_rslora", "gradient_checkpointing"),
    ),
}


def _text(label: str, example: str = "", help_text: str = "") -> forms.CharField:
    widget = forms.TextInput({"placeholder": example, "autocomplete": "off", "spellcheck": "false"})
    return forms.CharField(label=label, required=False, help_text=help_text, widget=widget)


def _textarea(example: str, rows: int) -> forms.Textarea:
    return forms.Textarea({"placeholder": example, "rows": rows, "spellcheck": "false"})


def _lines(label: str, example: str, help_text: str) -> forms.CharField:
    return forms.CharField(label=label, required=False, help_text=help_text, widget=_textarea(example, 2))


def _checkbox(label: str) -> forms.BooleanField:
    return forms.BooleanField(label=label, required=False)


def _choice(setting: str, label: str, **words: str) -> forms.ChoiceField:
    """Build a menu of an adapter setting's values, in which the default is sent as nothing."""
    field = AdapterSpec.model_fields[setting]
    choices = [
        ("" if one == field.default else one, words.get(one, one)) for one in get_args(field.annotation)
    ]
    return forms.ChoiceField(label=label, required=False, choices=choices)


class SubmitForm(forms.Form):
    next_free: datetime | None = None
    """The time that the refusal of a booking offers in its place."""

    key = forms.CharField(
        widget=forms.HiddenInput, required=False, max_length=64, initial=lambda: uuid.uuid4().hex
    )
    kind = forms.ChoiceField(
        choices=[(kind, tab.label) for kind, tab in TABS.items()], initial="command", widget=forms.RadioSelect
    )
    name = _text("Name", "optional")
    project = _text("Project", "default")

    command = _lines("Command", "python train.py --lr 1e-4", "It runs in bash.")
    workdir = _text("Or run in", "/nfs/me/project", "A folder on the hosts, in place of sending one.")

    file = forms.CharField(
        label="Job file",
        required=False,
        strip=False,
        help_text="YAML or JSON as for gpufleet submit, or a Slurm script.",
        widget=_textarea("command: python train.py\nresources: {gpus: 1}", rows=16),
    )
    code = forms.CharField(label="Code folder", widget=forms.HiddenInput, required=False)
    # What the page says of that folder. It travels with the ref, so that the two can't disagree.
    code_note = forms.CharField(widget=forms.HiddenInput, required=False)
    git = forms.JSONField(widget=forms.HiddenInput, required=False)
    environment = _text(
        "Environment",
        "the worker's own",
        "Such as requirements.txt, uv.lock, environment.yml, /path/to/venv, conda:NAME or image:NAME.",
    )
    setup = _lines("Set-up lines", "pip install einops", "They run first, in bash.")
    secrets = _text("Secrets", "HF_TOKEN", "Names, from your account or the project.")
    datasets = _text("Named data sets", "imagenet", "It goes to a node that has them.")
    max_parallel = _text("Sweep jobs at once", "all")
    goal = _text("Best of a sweep", "top1=max", "A metric, and max or min.")
    notify = _text("Notify", "as usual")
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
    offload = _choice("offload", "Offload a large base to", none="nowhere", ram="RAM")
    shard = forms.ChoiceField(
        label="Shard the base",
        required=False,
        choices=[("", "if it is too large"), ("true", "always"), ("false", "never")],
    )
    seed = _text("Seed", "0")
    revision = _text("Model revision", "main")
    init_from = _text("Start from adapter", "none")
    use_rslora = _checkbox("rsLoRA: scale by the root of the rank")
    gradient_checkpointing = _checkbox("Gradient checkpointing: less memory, more time")

    gpus = _text("GPUs", "0")
    vram = _text("VRAM per GPU", "whole card", "Such as 8GiB, or auto.")
    cpus = _text("CPUs", "1")
    ram = _text("RAM", "no limit")
    time_limit = _text("Time limit", "none", "Such as 2h.")
    gpu_types = _text("GPU types", "any", "Such as h100, a100.")

    node = _text("Node", "any")
    labels = _text("Labels", "any", "Such as room=lab2.")
    nodes = _text("Nodes", "1")
    priority = _text("Priority", "50", "0 to 100.")
    retries = _text("Retries", "0")
    exclude = _text("Not on nodes", "none")
    after = _text("After jobs succeed", "none", "Such as 12, 13.")
    after_any = _text("After jobs end", "none", "In any way.")
    start_at = forms.CharField(label="Start at", widget=forms.HiddenInput, required=False)
    env = _lines("Variables", "SEED=1", "NAME=value, one a line.")
    sweep = _lines(
        "Sweep", "lr = 1e-4, 3e-4", "NAME = values, one a line: an adapter setting, or {NAME} in the command."
    )
    outputs = _text("Files to keep", "all that it writes", "Patterns within its folder, such as out/, *.pt.")
    resume_workdir = _checkbox("Resume: a new attempt gets back what it wrote in its folder")
    early_stopping = _checkbox("Stop the sweep's losers early")
    preemptible = _checkbox("Preemptible: an urgent job may stop and requeue it")
    wait_for_hardware = _checkbox("Queue it even if no node could fit it today")

    def clean_uploads(self) -> dict[str, dict[str, str]]:
        try:
            return _UPLOADS.validate_python(self.cleaned_data["uploads"] or {})
        except ValidationError:
            self.add_error(None, "The list of uploaded files is damaged. Load the page again.")
            return {}

    @property
    def tab(self) -> Tab:
        return TABS[self.cleaned_data["kind"]]

    def spec(self, user: User | None = None) -> JobSpec:
        """Return the job that a valid form describes, or raise `InvalidInput`."""
        filled = {name: value for name, value in self.cleaned_data.items() if value}
        given = {name: filled[name] for name in filled if self.tab.shows(name) and name not in _OF_THE_PAGE}
        if missing := self.tab.missing(given):
            raise InvalidInput(*((name, "is required; fill it in") for name in missing))
        if given.get("code") == UNSENT:
            advice = "if that broke off, pick it again, or press Remove to go without it"
            raise InvalidInput(("code", f"is not uploaded yet; {advice}"))
        return self.tab.spec(given | {"user": user} if "file" in given else given)

    def spec_to_submit(self, user: User) -> JobSpec:
        spec = self.tab.for_this_fleet(self.spec(user), self.cleaned_data)
        # A script may submit such a job and retry its parent later. Here it can only be a mistake.
        if lost := submission.lost_parent(spec):
            raise InvalidInput(("after", lost))
        return spec

    def add_errors(self, error: UserError) -> None:
        """Show each problem beside its field, or above the form if this tab has no field for it."""
        self.next_free = getattr(error, "next_free", None)
        for where, what in error.problems if isinstance(error, InvalidInput) else [("", str(error))]:
            field = next((part for part in where.split(".") if part in self._labels), None)
            if where == "code" and not self.tab.errors_by_field:
                field = "code"
            text = self.reworded(what)
            if field is None:
                is_section = where in SECTIONS and self.tab.errors_by_field
                self.add_error(None, f"{where}: {text}" if where and not is_section else as_sentence(text))
                continue
            if field in ("sweep", "env", "labels") and (entry := where.partition(f"{field}.")[2]):
                text = f"“{entry.removesuffix('.[key]')}” {text}"
            # A file's own name, at the start of a message about it, keeps its case.
            keeps_case = field in FILE_SETTINGS and not text.startswith(("is ", "must ", "can't "))
            self.add_error(field, text if keeps_case else as_sentence(text))

    def reworded(self, text: str) -> str:
        return reworded(text, self._labels)

    @cached_property
    def _labels(self) -> dict[str, str]:
        """Map each setting that has a field on this tab to its label. A job file has only its own keys."""
        shown = [field for field in self if field.name != "kind" and self.tab.shows(field.name)]
        named = [field for field in shown if not field.is_hidden or field.name in ("code", "start_at")]
        labels = {field.name: str(field.label).partition(":")[0] for field in named}
        return labels if self.tab.errors_by_field else {}

    @property
    def problems(self) -> list[str]:
        """List every error, each after the label of its field."""
        labelled = [f"{field.label}: {error}" for field in self for error in field.errors]
        return [*map(str, self.non_field_errors()), *labelled]

    @property
    def start_time(self) -> str:
        """Return the start as the page's script reads it, or "" if what was given is no time."""
        text = re.sub(r"(:\d\d(?:\.\d+)?) (\d\d:\d\d)$", r"\1+\2", str(self["start_at"].value() or ""))
        try:  # A link's unescaped plus has arrived as a space.
            moment = datetime.fromisoformat(text)
        except ValueError:
            return ""
        return moment.isoformat()

    @property
    def folds(self) -> list[tuple[str, list[forms.BoundField], bool]]:
        """List each folded group's heading, its fields, and whether it has something to show."""
        groups = [(heading, [self[name] for name in names]) for heading, names in _FOLDED.items()]
        return [(heading, fields, any(map(_is_in_use, fields))) for heading, fields in groups]

    @property
    def has_more_options(self) -> bool:
        names = ("node", "labels", "nodes", "priority", "retries", "after", "notify", "env")
        more = ("exclude", "after_any", "preemptible", "wait_for_hardware")
        return any(_is_in_use(self[name]) for name in (*names, *more))


def _is_in_use(field: forms.BoundField) -> bool:
    return bool(field.value() or field.errors)
