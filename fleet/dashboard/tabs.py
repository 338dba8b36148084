"""The tabs of the submit form: how each turns the text of its fields into a job, and back."""

from collections.abc import Mapping
from typing import Any

from django.utils import timezone

from fleet.adapters import sizing
from fleet.slurm.translation import translate
from gpufleet import describe, sweeps, textfiles
from gpufleet.adapter_files import replace_names
from gpufleet.adapter_spec import FILE_SETTINGS, AdapterSpec
from gpufleet.errors import InvalidInput, UserError
from gpufleet.inventory.schema import parse_labels
from gpufleet.jobfile import read_job, with_changes
from gpufleet.resources_spec import Resources
from gpufleet.slurm.script import has_directives
from gpufleet.spec import JobSpec
from gpufleet.spec_checks import OF_A_HOLD

# What the page puts in place of an upload's ref until it has arrived, so that no job goes without it.
UNSENT = "unsent"
# The field, as against the kind of job that has the same name.
COMMAND_FIELD = "command"
SECTIONS = ("resources", "adapter")
"""The settings whose own keys are the form's fields."""


class Tab:
    """The command tab, and the base of the others. `given` holds the fields' values."""

    label = "Command"
    own_fields: tuple[str, ...] = ()
    """The fields that the other tabs must ignore."""
    errors_by_field = True
    """Whether an error is shown beside its field, rather than above the form."""
    required: tuple[str, ...] = ("command",)

    def shows(self, name: str) -> bool:
        """Tell whether the field is on this tab. The others keep their text, and are no part of its job."""
        return not any(name in tab.own_fields for tab in TABS.values() if tab is not self)

    def missing(self, given: Mapping[str, Any]) -> list[str]:
        """List the required fields that are empty, and that the sweep gives no values."""
        swept = {
            line.partition("=")[0].strip().removeprefix("adapter.") for line in _lines(given.get("sweep", ""))
        }
        return [name for name in self.required if not given.get(name) and name not in swept - {"command"}]

    def spec(self, given: dict[str, Any]) -> JobSpec:
        return JobSpec.parse(_parse_fields(given))

    def settings_of(self, spec: JobSpec) -> dict[str, Any]:
        """Return a job's settings under the names of the form's fields, to clone it."""
        job = spec.to_json()
        goal = {"goal": f"{spec.goal.metric}={spec.goal.direction}"} if spec.goal else {}
        return {**job, **job.get("resources", {}), **goal}

    def for_this_fleet(self, spec: JobSpec, given: dict[str, Any]) -> JobSpec:
        """Add the defaults that depend on the fleet's hardware."""
        return spec

    def cpu_notice(self, spec: JobSpec, given: dict[str, Any]) -> str:
        """Explain why the job would get no card, for a preview that warns of it."""
        return describe.on_cpu(spec.to_json())


class HoldTab(Tab):
    label, required = "Hold cards", ()

    def shows(self, name: str) -> bool:
        return name in (*OF_A_HOLD, *Resources.model_fields) and name != "nodes"


class FileTab(Tab):
    label, own_fields, errors_by_field = "Job file", ("file",), False
    required = ("file",)

    def shows(self, name: str) -> bool:
        return name in ("file", "code", "git")

    def spec(self, given: dict[str, Any]) -> JobSpec:
        """Read the job file, or a Slurm script. A folder that was picked replaces the file's own `code`."""
        picked = {"code": given["code"], "git": given.get("git")} if "code" in given else {}
        text = given.get("file", "").removeprefix("\ufeff")
        try:
            if text.startswith("#!") and has_directives(text):
                job = translate(given["user"], text, timezone.get_current_timezone())
                return JobSpec.parse(job | picked | ({"workdir": None} if picked else {}))
            return read_job(text, **picked)
        except InvalidInput:
            raise
        except UserError as error:
            raise InvalidInput(("", f"In the job file, {error}")) from None


class AdapterTab(Tab):
    label, own_fields = "Adapter", (*AdapterSpec.model_fields, "uploads", "early_stopping")
    required = ("base_model", "dataset")

    def shows(self, name: str) -> bool:
        return super().shows(name) and name not in ("command", "workdir", "outputs", "resume_workdir")

    def spec(self, given: dict[str, Any]) -> JobSpec:
        job = _parse_fields(given)
        job["file_names"] = {}
        adapter = job["adapter"] = {name: job.pop(name) for name in AdapterSpec.model_fields if name in job}
        if "dataset" in adapter:
            lines = _lines(adapter["dataset"])
            adapter["dataset"] = lines if len(lines) > 1 else lines[0]
        if "epochs" in adapter and "steps" in adapter:
            raise InvalidInput(("steps", "would override the epochs; clear one of the two"))
        if "columns" in adapter:
            adapter["columns"] = _columns(adapter["columns"])
        uploads = job.pop("uploads", {})
        for setting in FILE_SETTINGS:  # A field shows an upload's name, and the job needs its ref.
            refs = uploads.get(setting, {})
            typed = _lines(given.get(setting, ""))
            if unsent := next((name for name in typed if refs.get(name) == UNSENT), None):
                raise InvalidInput(
                    (setting, f"{unsent} is not uploaded yet; if that broke off, upload it again")
                )
            refs = {name: ref for name, ref in refs.items() if ref != UNSENT}
            replace_names(job, setting, refs)
            job["file_names"] = {ref: name for name, ref in refs.items()} | job["file_names"]
        if "gpu_types" in given and "gpus" not in given:
            job["resources"].setdefault("vram", "auto")
        return JobSpec.parse(job)

    def settings_of(self, spec: JobSpec) -> dict[str, Any]:
        job, uploads = super().settings_of(spec), {}
        for setting in FILE_SETTINGS:
            used = f"{job['adapter'].get(setting)} {job.get('sweep')}"
            uploads[setting] = {name: ref for ref, name in spec.file_names.items() if ref in used}
            replace_names(job, setting, spec.file_names)
        # Without this, the form would give a card to a fine-tune that ran on the CPU.
        no_card = {"gpus": 0} if spec.resources else {}
        return {**no_card, **job, **job["adapter"], "uploads": uploads}

    def for_this_fleet(self, spec: JobSpec, given: dict[str, Any]) -> JobSpec:
        """Ask for a card if the card fields were left empty and some node could give one."""
        if given["gpus"] or spec.resources is None or spec.resources.gpus:
            return spec
        with_card = JobSpec.parse(with_changes(spec.to_json(), {"resources.vram": "auto"}))
        return with_card if sizing.could_have_a_card(with_card) else spec

    def cpu_notice(self, spec: JobSpec, given: dict[str, Any]) -> str:
        if given["gpus"]:
            return "It trains on the CPU, as GPUs is 0. For a card, leave GPUs empty."
        return "It trains on the CPU, as no node that it may run on has a card."


TABS = {"command": Tab(), "adapter": AdapterTab(), "hold": HoldTab(), "file": FileTab()}


def _parse_fields(given: dict[str, Any]) -> dict[str, Any]:
    """Parse the fields that the tabs share, and nest those of `resources`."""
    job = dict(given)
    if "labels" in job:
        try:
            job["labels"] = parse_labels(job["labels"])
        except ValueError as error:
            raise InvalidInput(("labels", str(error))) from None
    if "env" in job:
        job["env"] = _variables(job["env"])
    if "sweep" in job:
        grid = sweeps.typed_grid([line.removesuffix(",") for line in _lines(job["sweep"])], "sweep")
        job["sweep"] = {name: [one.strip() for one in values] for name, values in grid.items()}
    for name in job.keys() & {"command", "setup"}:
        job[name] = job[name].replace("\r\n", "\n")
    job["resources"] = {name: job.pop(name) for name in Resources.model_fields if name in job} or None
    return job


def _lines(text: str) -> list[str]:
    return [line.strip() for line in text.splitlines() if line.strip()]


def _variables(text: str) -> dict[str, str]:
    lines = _lines(text)
    if bad := next((line for line in lines if "=" not in line), None):
        raise InvalidInput(("env", f"{bad!r:.60} has no =; write NAME=value"))
    return {name.strip(): value for name, _, value in (line.partition("=") for line in lines)}


def _columns(text: str) -> object:
    """Read `question=q, answer=a`, or the `{question: q, answer: a}` of a job file."""
    if not text.startswith("{") and all("=" in part for part in text.split(",")):
        return {ours: theirs.strip() for ours, theirs in _variables(text.replace(",", "\n")).items()}
    try:
        return textfiles.load_document(text if text.startswith("{") else f"{{{text}}}")
    except UserError:
        raise InvalidInput(("columns", "can't be read; write question=my column, answer=my other")) from None
