"""What differs between kinds of job. Each kind is the class `Kind` in the module `fleet.kinds.NAME`.

The defaults here are those of a command, and a kind overrides what it needs.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar, get_args

from django.db.models import Q
from django.utils.module_loading import import_string

import scheduler
from fleet.jobs.sharing import Sharing
from gpufleet import schemas
from gpufleet.jobfile import with_changes
from gpufleet.spec import JobSpec
from gpufleet.states import Reason

if TYPE_CHECKING:
    from fleet.accounts.models import User
    from fleet.inventory.models import Gpu, Node
    from fleet.jobs.models import Artifact, Attempt, Job, Launch, Sweep

KINDS: tuple[str, ...] = get_args(JobSpec.model_fields["kind"].annotation)
# Workers have no use for these, and older ones refuse them.
_OF_THE_SERVER = ("file_names", "after_any", "start_at")


@dataclass
class Sized:
    """A request to the scheduler, with notes on whatever was chosen for the user."""

    request: scheduler.Request
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Targets:
    """What a job that tests nodes must run on."""

    nodes: tuple[str, ...] = ()
    cards: frozenset[int] | None = None
    """By index. None for those that are free."""


class JobKind:
    runs_code: ClassVar[bool] = True
    """If not, it only holds its cards: any node takes it, and the server ends it at its time limit."""
    is_open_ended: ClassVar[bool] = False
    """Whether it lasts as long as someone wants it. Its runs then teach nothing, and it has `time_left`."""
    name_is_public: ClassVar[bool] = False
    """Whether everyone may see its default name."""
    sizes_itself: ClassVar[bool] = False
    """Whether `size` chooses its memory, by the whole fleet. If not, `vram: auto` goes by earlier runs."""
    keeps_workdir: ClassVar[bool] = True
    """Whether it runs its owner's code, which may write in its own folder."""
    saves_shards: ClassVar[bool] = True
    """Whether each node may save a part of its state that the others need."""
    tests_nodes: ClassVar[bool] = False
    """Whether it tests its `targets`. It then starts ahead of the queue, and also where a cordon stands."""
    notify_on: ClassVar[tuple[str, ...]] = ()
    """In place of its owner's usual events."""
    has_port: ClassVar[bool] = False
    """Whether it listens on a port, and has `service` among its fields."""
    takes_key_as_login: ClassVar[bool] = False
    """Whether requests to its port carry its key as a bearer token. It then gets and sets no cookies."""
    opens_terminal: ClassVar[bool] = False
    """Whether its page opens its terminal at once."""
    banner: ClassVar[str] = ""
    """A template to show under the title of its page, with `banner_context`."""
    panel: ClassVar[str] = ""
    """A template to show under the log on its page, with `panel_context`."""
    upload_settings: ClassVar[tuple[str, ...]] = ()
    """The settings besides `code` that may name uploads, as lookups into the spec."""
    keeps_results: ClassVar[Q] = Q()
    """A filter for the jobs whose result files retention must spare."""

    def default_name(self, spec: JobSpec) -> str:
        words = spec.command if isinstance(spec.command, list) else [spec.command or ""]
        return "".join(char for char in " ".join(" ".join(words).split()) if char.isprintable())[:60] or "job"

    def check(self, job: "Job") -> None:
        """Raise `UserError` if the job may not join the queue, for the first time or again."""

    def check_uploads(self, job: "Job") -> None:
        """Raise `InvalidInput` if an upload that it names, besides its code, is missing or no good."""

    def required_labels(self, spec: JobSpec) -> list[str]:
        """List the software that its node must have."""
        return []

    def targets(self, spec: JobSpec) -> Targets:
        return Targets()

    def history_key(self, spec: JobSpec) -> tuple[str | tuple[str, ...], float | None]:
        """Return the command by which earlier runs count as alike, and its amount of work if known."""
        return tuple(spec.command) if isinstance(spec.command, list) else spec.command or "", None

    def time_left(self, time_limit_s: float | None, elapsed_s: float) -> scheduler.Estimate | None:
        """Say how much longer it lasts, in place of an estimate from earlier runs."""
        return None

    def size(self, job: "Job", asked: Sized) -> Sized:
        """Adjust the request of a job that is not saved yet."""
        return asked

    def preview_fields(self, job: "Job") -> dict[str, Any]:
        """Return its own fields of `schemas.Preview`. `notes` are added to the others."""
        return {}

    def before_saving(self, job: "Job") -> None:
        """Save the rows that the job refers to. Called under the lock."""

    def before_planning(self) -> bool:
        """Do what its queued or running jobs wait for. Return whether that changed any."""
        return False

    def leaves_size_open(self, job: "Job") -> bool:
        """Tell whether its request is to follow from a memory estimate, and not from its own settings."""
        return False

    def sharing(self, job: "Job") -> Sharing | None:
        """Describe how the job can share a base model with others, if it can."""
        return None

    def on_claim(self, launch: "Launch") -> str:
        """Return a notice for the job, if there is one, as a worker takes its launch."""
        return ""

    def spec_for(self, job: "Job", node: "Node") -> dict[str, Any]:
        """Return the spec as that node's worker must get it."""
        unknown = () if node.facts.get("keeps_workdir") else ("outputs", "resume_workdir")
        spec = {key: value for key, value in job.spec.items() if key not in (*_OF_THE_SERVER, *unknown)}
        return with_changes(spec, {"resources.exclude": None})

    def secrets_for(self, launch: "Launch") -> dict[str, str]:
        """Return variables for the launch that must stay off its host's disk, and out of its log."""
        return {}

    def readable_routes(self, job: "Job") -> str:
        """Return a pattern for the routes that the job may GET as its owner, with a token of its own."""
        return ""

    def inputs(self, job: "Job") -> Mapping[str, Sequence["Artifact"]]:
        """Return further files for the job, by their folder under `inputs`."""
        return {}

    def flaw_in_results(self, launch: "Launch") -> tuple[Reason, str] | None:
        """Say why a first launch that exited 0 has failed all the same. Called outside the lock."""
        return None

    def on_attempt_end(self, attempt: "Attempt") -> str:
        """Record what any ended attempt found, under the lock. Return why it has failed, if that shows it."""
        return ""

    def on_success(self, attempt: "Attempt") -> tuple[Reason, str]:
        """Record the results, under the lock. Return the job's reason and detail."""
        return Reason(attempt.reason), attempt.detail

    def api_fields(self, jobs: Sequence["Job"], gpus: Mapping[int, list["Gpu"]]) -> dict[int, dict[str, Any]]:
        """Return its own fields of `schemas.Job`, by job, in a fixed number of queries."""
        return {}

    def amend_standings(self, sweep: "Sweep", standings: Mapping[int, schemas.Standing]) -> None:
        """Set the kind's own fields in a sweep's leaderboard, which is keyed by job."""

    def files_shown(self, job: "Job") -> list[tuple[str, str]]:
        """List the files that the job's page shows among its settings, each after its label."""
        return []

    def banner_context(self, job: "Job", viewer: "User") -> dict[str, Any]:
        return {}

    def panel_context(self, job: "Job") -> dict[str, Any]:
        return {}


@cache
def kind_named(name: str) -> JobKind:
    kind: JobKind = import_string(f"fleet.kinds.{name}.Kind")()
    return kind
